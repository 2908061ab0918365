"""Evaluations as the paper's table, and as rows for pandas."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rgi_jax import metrics
from rgi_jax.evaluation.running import Evaluation
from rgi_jax.geometry import WALL_NAMES
from rgi_jax.table import UNKNOWN, format_table

COLUMNS = (
    "method", "room", "wall", "found_wall", "true_m", "found_m", "error_cm", "error_deg", "right",
    "reliable", "std_cm", "room_error_cm", "room_error_deg", "plan_overlap", "refusal",
)  # fmt: skip


def error_table(evaluations: Mapping[str, Evaluation]) -> str:
    """Format the paper's error table.

    Args:
        evaluations: The evaluations by column label, as `evaluate` returns them.

    Returns:
        A text table of the mean errors of each wall and of the room, and summary statistics.
    """
    names = list_wall_names(*evaluations.values())
    columns = [_format_column(evaluation, names) for evaluation in evaluations.values()]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return format_table([["", *evaluations], *rows])


def error_rows(evaluations: Mapping[str, Evaluation]) -> list[dict[str, Any]]:
    """List the errors as records for `pandas.DataFrame`.

    Args:
        evaluations: The evaluations by method, as `evaluate` returns them.

    Returns:
        One record with the keys `COLUMNS` for each method, room and true wall. An unmatched
        estimated wall has a record without `wall`, and a rejected room one with its `refusal`.
    """
    return [
        dict.fromkeys(COLUMNS) | {"method": method} | row
        for method, evaluation in evaluations.items()
        for row in _iterate_rows(evaluation)
    ]


def list_wall_names(*evaluations: Evaluation) -> list[str]:
    """Return `WALL_NAMES`, followed by the sorted names of any other true walls."""
    names = {name for evaluation in evaluations for name in evaluation.true_names.ravel().tolist()}
    return [*WALL_NAMES, *sorted(names - {"", *WALL_NAMES})]


def _iterate_rows(evaluation: Evaluation) -> Iterator[dict[str, Any]]:
    estimate, truth = evaluation.found, evaluation.truth
    matches, overlaps = (
        metrics.matching_walls(estimate, truth),
        metrics.plan_overlap(estimate, truth),
    )
    walls, rooms = evaluation.wall_errors, evaluation.room_errors
    is_correct, is_estimate_correct = walls.right, metrics.wall_errors(truth, estimate).right
    estimated_distances, true_distances = estimate.walls.distance, truth.walls.distance

    def describe_estimated_wall(room: int, wall: int) -> dict[str, Any]:
        std = float(evaluation.distance_std[room, wall])
        return {
            "room": evaluation.names[room],
            "found_wall": str(evaluation.found_names[room, wall]),
            "found_m": float(estimated_distances[room, wall]),
            "right": bool(is_estimate_correct[room, wall]),
            "reliable": bool(evaluation.reliable[room, wall]),
            "std_cm": None if np.isnan(std) else 100 * std,
            "room_error_cm": 100 * float(rooms.distance[room]),
            "room_error_deg": float(rooms.angle_deg[room]),
            "plan_overlap": float(overlaps[room]),
        }

    for room in range(len(evaluation.names)):
        true_walls = np.flatnonzero(evaluation.true_names[room] != "")
        for wall in true_walls:
            cells = describe_estimated_wall(room, int(matches[room, wall]))
            # A plane that is correct for another wall is not a reliable estimate of this one.
            cells["reliable"] &= cells["right"] == bool(is_correct[room, wall])
            yield cells | {
                "wall": str(evaluation.true_names[room, wall]),
                "true_m": float(true_distances[room, wall]),
                "error_cm": 100 * float(walls.distance[room, wall]),
                "error_deg": float(walls.angle_deg[room, wall]),
                "right": bool(is_correct[room, wall]),
            }
        estimated_walls = np.flatnonzero(evaluation.found_names[room] != "")
        for wall in np.setdiff1d(estimated_walls, matches[room, true_walls]).tolist():
            yield describe_estimated_wall(room, wall)
    for name, reason in evaluation.refusals.items():
        yield {"room": name, "refusal": reason}


def _format_column(evaluation: Evaluation, names: list[str]) -> dict[str, str]:
    def format_mean_and_std(values: Any) -> str:
        return f"{values.mean():.2f} +/- {values.std():5.2f}" if values.size else UNKNOWN

    def format_percentage(fraction: float) -> str:
        return UNKNOWN if np.isnan(fraction) else f"{100 * fraction:.1f}%"

    walls, rooms, scores = evaluation.wall_errors, evaluation.room_errors, evaluation.scores
    wall_masks = {name: evaluation.true_names == name for name in names}
    column = {"Distance error (cm, mean +/- std)": ""}
    column |= {
        f"  {name}": format_mean_and_std(100 * walls.distance[mask])
        for name, mask in wall_masks.items()
    }
    column |= {
        "  room, E_d": format_mean_and_std(100 * rooms.distance),
        "Angle error (degrees)": "",
    }
    # The trailing space distinguishes these keys from those of the distance rows.
    column |= {
        f"  {n} ": format_mean_and_std(walls.angle_deg[mask])
        for n, mask in wall_masks.items()
        if n != "floor"
    }
    return column | {
        "  room, E_theta": format_mean_and_std(rooms.angle_deg),
        "Median E_d (cm)": f"{scores.median_cm:.2f}",
        "Walls within 5 cm and 2 degrees": format_percentage(scores.walls_right),
        "Walls called reliable": format_percentage(scores.walls_reliable),
        "  of those, wrong": format_percentage(scores.reliable_but_wrong),
        "Plan overlap (intersection over union)": format_percentage(scores.plan_overlap),
        "Rooms scored": str(len(evaluation.names)),
        "Rooms refused": str(len(evaluation.refusals)),
    }
