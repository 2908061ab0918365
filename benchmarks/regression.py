"""Accuracy and calibration in fixed simulated rooms, with cached results. See docs/accuracy.md.

Only the public API is used, so an earlier release on `PYTHONPATH` can be recorded too.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import tyro
from matplotlib.figure import Figure
from scipy.stats import binomtest

import rgi_jax as rgi
from benchmarks._conditions import CONDITIONS, SAMPLE_RATE, get_constraints, load_case
from benchmarks._scores import METRICS, RoomScore, format_estimate, resample_metric, score_result
from benchmarks.harness import print_table
from rgi_jax.network import load_network

CALIBRATION_BIN_COUNT = 10


@dataclass(frozen=True)
class Options:
    """Print the accuracy in each condition as a Markdown table, with 95% confidence intervals."""

    rooms: int = 20
    """The number of rooms in each single-position condition."""
    fused_rooms: int | None = None
    """The number of rooms in each fused condition; by default half of --rooms, rounded up."""
    conditions: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = tuple(CONDITIONS)
    """The conditions to run."""
    method: str = "hybrid"
    """The `method` of `rgi.fuse`."""
    checkpoint: str | None = None
    """Its `checkpoint`: a path, or a packaged name such as cost-volume."""
    seed: int = 0
    """Selects the rooms and their effects."""
    label: str | None = None
    """Store the results under this name, and reuse those that are already stored under it."""
    compare: str | None = None
    """Also print the paired differences from the results stored under this label."""
    calibration_plot: Path | None = None
    """Save a plot of the stated probability against the fraction right, as PNG, SVG or PDF."""
    cache_directory: Path = Path(".regression_cache")
    """Holds the simulated responses and the labelled results."""

    def get_room_count(self, condition: str) -> int:
        """Return the number of rooms to evaluate in `condition`."""
        if CONDITIONS[condition].position_count == 1:
            return self.rooms
        return self.fused_rooms or (self.rooms + 1) // 2

    def get_score_path(self, label: str, condition: str, index: int) -> Path:
        """Return the file that stores one room's result under `label`."""
        directory = self.cache_directory / "results" / label / f"seed-{self.seed}"
        return directory / condition / f"{index}.json"


def validate_options(options: Options) -> None:
    """Raise `InputError` for an unusable option, before any room is evaluated."""
    if not options.conditions or not set(options.conditions) <= set(CONDITIONS):
        raise rgi.InputError(
            f"--conditions must be among {', '.join(CONDITIONS)}, not {list(options.conditions)}."
        )
    for flag, value, minimum in (
        ("--rooms", options.rooms, 1),
        ("--fused-rooms", options.fused_rooms, 1),
        ("--seed", options.seed, 0),
    ):
        if value is not None and value < minimum:
            raise rgi.InputError(f"{flag} must be at least {minimum}, not {value}.")
    for flag, label in (("--label", options.label), ("--compare", options.compare)):
        if label is not None and not re.fullmatch(r"\w[\w.-]*", label):
            raise rgi.InputError(f"{flag} {label!r} may hold only letters, digits, '.', '-', '_'.")
    if options.compare and not any(
        options.get_score_path(options.compare, condition, 0).exists()
        for condition in options.conditions
    ):
        raise rgi.InputError(
            f"--compare {options.compare} has no results for --seed {options.seed} and these "
            f"conditions in {options.cache_directory}. Record them with --label {options.compare}."
        )


def read_score(path: Path) -> RoomScore | None:
    """Return the result stored in `path`; None if it is absent or was written incompletely."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=RoomScore)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def evaluate_room(options: Options, name: str, index: int) -> RoomScore:
    """Return the result for room `index` of the condition `name`, from the cache if possible."""
    condition, method = CONDITIONS[name], options.method
    case = load_case(options.cache_directory, name, options.seed, index)
    path = options.get_score_path(options.label, name, index) if options.label else None
    if path and (stored := read_score(path)):
        if (stored.method, stored.input_digest) != (method, case.digest):
            raise rgi.InputError(
                f"{path} was recorded with --method {stored.method} on responses "
                f"{stored.input_digest}, not {method} on {case.digest}. Choose another --label."
            )
        return stored
    fuse_options = get_constraints(condition, case, method) | {"method": method}
    if options.checkpoint:
        fuse_options["checkpoint"] = load_network(options.checkpoint)
    try:
        result = rgi.fuse(case.rirs, SAMPLE_RATE, condition.array, **fuse_options)
        score = score_result(result, case.room, case.digest, method)
    except rgi.InputError as error:
        if str(error).startswith("method "):  # an invalid option, not a rejected recording
            raise
        score = RoomScore(case.digest, method, len(case.room.walls.distance), rejection=str(error))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(score))
    return score


def summarize_rooms(condition: str, rooms: Sequence[RoomScore]) -> dict[str, object]:
    """Return the table row for `rooms`."""
    cells = {
        heading: format_estimate(resample_metric(metric, rooms), metric.format_spec)
        for heading, metric in METRICS.items()
    }
    rejected_count = sum(room.rejection is not None for room in rooms)
    return {"Condition": condition, "Rooms": len(rooms), **cells, "Rejected": rejected_count}


def summarize_differences(
    condition: str, pairs: Sequence[tuple[RoomScore, RoomScore]]
) -> dict[str, object]:
    """Return the table row for the first result of each pair minus the second."""
    rooms, baselines = zip(*pairs, strict=True)
    cells = {
        heading: format_estimate(
            resample_metric(metric, rooms) - resample_metric(metric, baselines),
            f"+{metric.format_spec}",
        )
        for heading, metric in METRICS.items()
    }
    return {"Condition": condition, "Rooms": len(pairs), **cells}


def print_comparison(
    options: Options, label: str, scores: Mapping[str, Sequence[RoomScore]]
) -> None:
    """Print the paired differences from `label`, over the rooms that it has results for."""
    pairs: dict[str, list[tuple[RoomScore, RoomScore]]] = {}
    for condition, rooms in scores.items():
        for index, room in enumerate(rooms):
            path = options.get_score_path(label, condition, index)
            if baseline := read_score(path):
                if baseline.input_digest != room.input_digest:
                    raise rgi.InputError(
                        f"{path} was recorded on responses {baseline.input_digest}, not "
                        f"{room.input_digest}, so --compare {label} cannot pair them."
                    )
                pairs.setdefault(condition, []).append((room, baseline))
    if len(pairs) > 1:
        pairs["all"] = [pair for condition_pairs in pairs.values() for pair in condition_pairs]
    print_table(f"Difference from {label}", (summarize_differences(*row) for row in pairs.items()))


def plot_calibration(rooms: Sequence[RoomScore]) -> Figure:
    """Plot the fraction of walls that are right against their stated probability, in bins."""
    walls = [wall for room in rooms for wall in room.walls if wall.probability is not None]
    if not walls:
        raise rgi.InputError("--calibration-plot needs wall probabilities, but no result has any.")
    probabilities, is_right = np.array([(wall.probability, wall.is_right) for wall in walls]).T
    bins = np.digitize(probabilities, np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1)[1:-1])
    figure = Figure(figsize=(4.8, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), (1, 1), color="gray", linestyle="--", linewidth=1)
    for bin_index in np.unique(bins):
        in_bin = bins == bin_index
        test = binomtest(int(is_right[in_bin].sum()), int(in_bin.sum()))
        point = probabilities[in_bin].mean(), test.statistic
        errors = np.abs(np.array(test.proportion_ci(method="wilson")) - test.statistic)
        axes.errorbar(*point, errors[:, None], fmt="o", color="C0", capsize=3)
        axes.annotate(str(test.n), point, xytext=(5, -10), textcoords="offset points", size=8)
    axes.set(
        xlim=(-0.03, 1.08),
        ylim=(-0.05, 1.03),
        xlabel="Stated probability",
        ylabel="Fraction within 5 cm and 2 degrees",
        title=f"{len(walls)} walls: counts and 95% intervals",
    )
    return figure


def run_benchmark(options: Options) -> None:
    """Evaluate every room, and print the tables."""
    validate_options(options)
    scores: dict[str, list[RoomScore]] = {}

    def evaluate_condition(name: str) -> dict[str, object]:
        indices = range(options.get_room_count(name))
        scores[name] = [evaluate_room(options, name, index) for index in indices]
        return summarize_rooms(name, scores[name])

    title = f"Accuracy of {options.label or options.method}, seed {options.seed}"
    print_table(title, map(evaluate_condition, options.conditions))
    all_rooms = [room for rooms in scores.values() for room in rooms]
    if len(scores) > 1:
        print_table("All conditions", [summarize_rooms("all", all_rooms)])
    if options.compare:
        print_comparison(options, options.compare, scores)
    if options.calibration_plot:
        rgi.plot.save(plot_calibration(all_rooms), options.calibration_plot)


def main() -> None:
    try:
        run_benchmark(tyro.cli(Options))
    except rgi.InputError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
