"""`rgi evaluate`: compare methods and checkpoints on rooms with ground truth."""

import csv
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from tyro.conf import UseAppendAction, arg

import rgi_jax as rgi
from rgi_jax.cli.reading_options import ReadingOptions
from rgi_jax.cli.simulation_options import SimulationOptions
from rgi_jax.cli.solving import Bounds, Method, Solver, Solving
from rgi_jax.cli.terminal import escape_control_characters, print_error, print_saved, with_progress
from rgi_jax.cli.workers import map_in_order
from rgi_jax.errors import InputError
from rgi_jax.io.suffixes import PICTURE_SUFFIXES, check_suffix

if TYPE_CHECKING:
    from rgi_jax.evaluation import Evaluation, Example

DEFAULT_ROOM_COUNT = 50  # enough to rank the methods, in under a minute
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class ComparedSolving(Solving):
    """Constraints on the measurement and the room. Lengths are metres: a value or a range."""

    checkpoint: Annotated[UseAppendAction[tuple[Path, ...]], arg(metavar="DIR")] = ()  # type: ignore[assignment]
    """Network weights from train.py, or `shipped` or `paper`. Repeat it for a column for each."""


@dataclass(frozen=True)
class Evaluate:
    """Print the error table for simulated rooms, a data set's split or a directory."""

    methods: Annotated[tuple[Method, ...] | None, arg(aliases=["--method"], metavar="NAME ...")] = (
        None
    )
    """Which of hybrid, model, crnn and network to compare; by default the first three."""
    data_dir: Annotated[Path | None, arg(metavar="DIR")] = None
    """A data set's directory, instead of simulated rooms."""
    split: str = "test"
    """The split of --data-dir."""
    folder: Annotated[Path | None, arg(metavar="DIR")] = None
    """Measurements, each with its ground truth in a .json file of the same name."""
    rooms: Annotated[int | None, arg(metavar="N")] = None
    """The number of rooms; by default 50 simulated ones, or all of --data-dir or --folder."""
    fuse: Annotated[int, arg(metavar="N")] = 1
    """The number of microphone positions to simulate and fuse in each room."""
    json: bool = False
    """Print one line of JSON for each method, instead of a table."""
    csv: bool = False
    """Print one row for each method, room and wall, instead of a table."""
    plot: Annotated[Path | None, arg(metavar="OUT")] = None
    """Save the distributions of the errors, as .png, .svg or .pdf."""
    workers: Annotated[int | None, arg(metavar="N")] = None
    """Processes to use; by default up to 2, when there are enough rooms and cores."""
    recording: SimulationOptions = field(default_factory=SimulationOptions)
    solving: ComparedSolving = field(default_factory=ComparedSolving)
    bounds: Bounds = field(default_factory=Bounds)

    def run(self) -> int:
        from rgi_jax.evaluation import METHODS, error_rows, error_table, evaluate
        from rgi_jax.evaluation.running import select_supported_methods
        from rgi_jax.io.writers.provenance import check_replaceable

        if self.methods == ():
            raise InputError("--methods needs at least one method.")
        if self.rooms is not None and self.rooms < 1:
            raise InputError(f"--rooms must be at least 1, not {self.rooms}.")
        if self.json and self.csv:
            raise InputError("give either --json or --csv, not both.")
        if self.plot:
            check_suffix(self.plot, PICTURE_SUFFIXES)
            check_replaceable([self.plot], "export")
        for solver in self._build_solvers(self.methods or METHODS).values():
            solver.check(self.fuse)
        unreadable: list[InputError] = []
        count, examples = self._load_examples(unreadable.append)

        def map_with_progress(function: Callable, items: Iterable) -> Iterator:
            outputs = map_in_order(function, items, count, self.workers)
            return with_progress(outputs, count, "Finding rooms")

        try:
            supported, examples = select_supported_methods(examples)
            solvers = {
                label: solver.solve
                for label, solver in self._build_solvers(self.methods or supported).items()
            }
            evaluations = evaluate(examples, solvers, mapper=map_with_progress)
        finally:
            for error in unreadable:
                print_error(error)
        for method, evaluation in evaluations.items():
            for name, reason in evaluation.refusals.items():
                print_error(f"{name}, {method}: {reason}")
            if self.json:
                print(json.dumps(_to_record(method, evaluation)))
        if self.csv:
            _print_csv(error_rows(evaluations))
        elif not self.json:
            print(error_table(evaluations))
        if self.plot:
            rgi.plot.save(
                rgi.plot.comparison({m: e.room_errors for m, e in evaluations.items()}), self.plot
            )
            print_saved(self.plot)
        return (
            1
            if unreadable or any(evaluation.refusals for evaluation in evaluations.values())
            else 0
        )

    def _build_solvers(self, methods: tuple[Method, ...]) -> dict[str, Solver]:
        """Return each column's solver by its label: a method, for each checkpoint that it takes."""
        from rgi_jax.evaluation.running import distribute_options

        defaults = asdict(ComparedSolving())
        user_specified = {key: v for key, v in asdict(self.solving).items() if v != defaults[key]}
        method_options = distribute_options(methods, user_specified)
        # As in the paper, only the baseline receives the bounds if it is among the methods.
        bounds_by_method = {"model" if "model" in methods else "hybrid": self.bounds}
        solvers = {}
        for method, options in method_options.items():
            checkpoints = dict.fromkeys(options.pop("checkpoint", [None]))
            for checkpoint in checkpoints:
                label = (
                    f"{method}:{escape_control_characters(checkpoint)}"
                    if len(checkpoints) > 1
                    else method
                )
                solving = Solving(**options, checkpoint=checkpoint)
                solvers[label] = Solver(
                    cast(Method, method), solving, bounds_by_method.get(method, Bounds())
                )
        return solvers

    def _load_examples(
        self, report_error: Callable[[InputError], None]
    ) -> "tuple[int, Iterable[Example]]":
        if self.data_dir and self.folder:
            raise InputError("give either --data-dir or --folder, not both.")
        if self.fuse != 1 and (self.data_dir or self.folder):
            raise InputError(
                f"--fuse {self.fuse} needs simulated rooms: --data-dir and --folder have their "
                "own positions."
            )
        if self.data_dir:
            from rgi_jax.evaluation import split_examples
            from rgi_jax.training.dataset import Split

            split = Split(self.data_dir, self.split)
            count = min(self.rooms or len(split), len(split))
            return count, islice(split_examples(split), count)
        if self.folder:
            from rgi_jax.io.readers.labelled import find_labelled_files

            truths = list(find_labelled_files(self.folder).items())[: self.rooms]
            return len(truths), self._read_examples(truths, report_error)
        count = self.rooms or DEFAULT_ROOM_COUNT
        return count, self.recording.examples(count, positions=self.fuse)

    def _read_examples(
        self, truths: "list[tuple[Path, rgi.Result]]", report_error: Callable[[InputError], None]
    ) -> "Iterator[Example]":
        from rgi_jax.evaluation import Example

        user_specified = ReadingOptions(
            self.recording.spacing,
            self.recording.positions,
            elements=self.recording.elements,
            up=self.recording.up,
        )
        user_specified.check()
        for path, truth in truths:
            reading = (
                user_specified if user_specified != ReadingOptions() else _derive_reading(truth)
            )
            try:
                yield Example(path.name, reading.read(str(path)), truth)
            except InputError as error:
                report_error(error)


def _derive_reading(truth: "rgi.Result") -> ReadingOptions:
    """Return the reading options that specify the array of `truth`."""
    if truth.element_positions[:, 1:].any():
        return ReadingOptions(elements=truth.elements)
    return ReadingOptions(positions=truth.array or None)


def _to_record(method: str, evaluation: "Evaluation") -> dict[str, Any]:
    from rgi_jax.evaluation.tables import list_wall_names

    distances, angles = evaluation.wall_errors
    wall_masks = {name: evaluation.true_names == name for name in list_wall_names(evaluation)}
    return {
        "method": method,
        "rooms": len(evaluation.names),
        "refused": len(evaluation.refusals),
        **{key: None if math.isnan(v) else v for key, v in evaluation.scores._asdict().items()},
        "walls": {
            name: {"mean_cm": 100 * distances[mask].mean(), "mean_deg": angles[mask].mean()}
            for name, mask in wall_masks.items()
        },
    }


def _print_csv(rows: list[dict[str, Any]]) -> None:
    def escape_formula(cell: object) -> object:
        """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(escape_formula, row.values()) for row in rows)
