"""Per-room scores of the regression benchmark, and their bootstrap statistics."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float

import rgi_jax as rgi
from rgi_jax import metrics

RESAMPLE_COUNT = 2000
CONFIDENCE_QUANTILES = (0.025, 0.975)


class WallScore(msgspec.Struct, frozen=True):
    """An estimated wall, compared with the nearest true wall.

    Attributes:
        is_right: Whether it is within 5 cm and 2 degrees.
        is_reliable: Whether the result calls it reliable.
        probability: The stated probability of `is_right`, if there is one.
        is_covered: Whether its `distance_interval`, if it has one, contains the true distance.
    """

    is_right: bool
    is_reliable: bool
    probability: float | None = None
    is_covered: bool | None = None


class RoomScore(msgspec.Struct, frozen=True):
    """One room's result. A rejected input has no estimated walls, so none of its walls is right.

    Attributes:
        input_digest: `Case.digest` of the responses.
        method: The method that was run.
        true_wall_count: The number of true walls.
        right_wall_count: How many of those were estimated within 5 cm and 2 degrees.
        error_cm: The paper's E_d, the root mean square distance error over the true walls.
        walls: The estimated walls.
        rejection: The message of the `InputError`, if one was raised.
    """

    input_digest: str
    method: str
    true_wall_count: int
    right_wall_count: int = 0
    error_cm: float | None = None
    walls: tuple[WallScore, ...] = ()
    rejection: str | None = None


def score_result(
    result: rgi.Result, truth: rgi.Room | rgi.PolygonRoom, input_digest: str, method: str
) -> RoomScore:
    """Compare `result` with `truth`."""
    # Polygons are matched by nearest plane; near 45 degrees of yaw the walls' names are ambiguous.
    estimate, truth = result.room.polygon, truth.polygon
    is_right = metrics.wall_errors(truth, estimate).right
    true_distances = truth.walls.distance[metrics.matching_walls(truth, estimate)]
    walls = zip(result.surfaces, is_right.tolist(), true_distances.tolist(), strict=True)
    return RoomScore(
        input_digest,
        method,
        true_wall_count=len(truth.walls.distance),
        right_wall_count=int(metrics.wall_errors(estimate, truth).right.sum()),
        error_cm=100 * float(metrics.room_errors(estimate, truth).distance),
        walls=tuple(_score_wall(result.walls[name], *rest) for name, *rest in walls),
    )


def _score_wall(wall: rgi.WallEstimate, is_right: bool, true_distance: float) -> WallScore:
    # Releases before result version 3 have neither attribute, and are benchmarked too.
    probability = getattr(wall, "probability", None)
    interval = getattr(wall, "distance_interval", None)
    is_covered = None
    if interval is not None:
        lower, upper = interval
        is_covered = bool(lower <= true_distance and (upper is None or true_distance <= upper))
    probability = None if probability is None else float(probability)
    return WallScore(is_right, bool(wall.reliable), probability, is_covered)


class Metric(NamedTuple):
    """A mean over the values of all rooms, and the format specification that prints it."""

    get_values: Callable[[RoomScore], Sequence[Any]]
    format_spec: str


METRICS = {
    "Right": Metric(lambda room: np.arange(room.true_wall_count) < room.right_wall_count, ".3f"),
    "Reliable": Metric(
        lambda room: [wall.is_reliable for wall in room.walls] or [False] * room.true_wall_count,
        ".3f",
    ),
    "Reliable but wrong": Metric(
        lambda room: [not wall.is_right for wall in room.walls if wall.is_reliable], ".3f"
    ),
    "Mean E_d, cm": Metric(lambda room: [] if room.error_cm is None else [room.error_cm], ".2f"),
    "Brier score": Metric(
        lambda room: [
            (wall.probability - wall.is_right) ** 2
            for wall in room.walls
            if wall.probability is not None
        ],
        ".3f",
    ),
    "Interval coverage": Metric(
        lambda room: [wall.is_covered for wall in room.walls if wall.is_covered is not None], ".3f"
    ),
}


def resample_metric(metric: Metric, rooms: Sequence[RoomScore]) -> Float[np.ndarray, "resamples"]:
    """Return `metric` of `rooms`, followed by its value on each resample; NaN without values.

    Whole rooms are resampled, because the errors of one room's walls are correlated. The resamples
    depend only on `len(rooms)`, so the difference of two results is a paired bootstrap.
    """
    values = [metric.get_values(room) for room in rooms]
    sums, counts = np.array([(np.sum(room_values), len(room_values)) for room_values in values]).T
    resamples = np.random.default_rng(0).integers(len(rooms), size=(RESAMPLE_COUNT, len(rooms)))
    indices = np.vstack([np.arange(len(rooms)), resamples])
    with np.errstate(invalid="ignore"):
        return sums[indices].sum(axis=1) / counts[indices].sum(axis=1)


def format_estimate(samples: Float[np.ndarray, "resamples"], format_spec: str) -> str:
    """Format the output of `resample_metric` as a value with its 95% confidence interval."""
    if np.isnan(samples[0]):
        return "-"
    lower, upper = np.nanquantile(samples[1:], CONFIDENCE_QUANTILES)
    return f"{samples[0]:{format_spec}} ({lower:{format_spec}} to {upper:{format_spec}})"
