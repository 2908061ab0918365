"""The room solver: one posterior over scenes, one search and one refiner. See docs/method.md."""
