"""Speed and accuracy measurements. Each module but `harness` has a `main()`."""
