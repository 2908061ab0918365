"""Results that use the keys of format version 3."""

from dataclasses import replace

from rgi_jax.results.types import NextStep
from tests.shapes import make_shaped_result, with_wall

WALL_CHANGES = {
    "back": {"reliable": False, "status": "given", "probability": 0.9},
    "right": {
        "reliable": False, "distance_std": 0.007, "probability": 0.62,
        "distance_interval": (2.7, 3.4),
    },
    "front": {
        "reliable": False, "status": "undetected", "distance_std": 1.01, "probability": 0.01,
        "distance_interval": (3.6, None),
    },
    "left": {"distance_std": 0.002, "probability": 0.999, "distance_interval": (1.996, 2.004)},
}  # fmt: skip


def make_partial_result():
    """Return a box with a given, an uncertain and an undetected wall, and a next step."""
    result = make_shaped_result("box")
    for name, changes in WALL_CHANGES.items():
        result = with_wall(result, name, **changes)
    return replace(
        result,
        method="hybrid",
        intervals={"width": (4.7, 5.4), "depth": (4.1, None), "area": (20.0, None)},
        next_step=NextStep("Record at x 2.0 m, y 3.0 m.", "--fuse", (2.0, 3.0, 0.2)),
    )
