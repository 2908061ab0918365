"""`rgi infer`: from files to rooms."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from tyro.conf import Positional, UseAppendAction, arg

import rgi_jax as rgi
from rgi_jax.cli.reading_options import ReadingOptions
from rgi_jax.cli.solving import Bounds, Method, Solver, Solving
from rgi_jax.cli.terminal import (
    escape_control_characters,
    is_stdout_closed,
    print_error,
    print_saved,
    with_progress,
)
from rgi_jax.cli.workers import map_in_order
from rgi_jax.errors import InputError
from rgi_jax.io.suffixes import PICTURE_SUFFIXES, check_suffix

OUT_OF_MEMORY_MESSAGE = (
    "there is not enough memory for it. Save only the first second or two of the responses, "
    "or try --workers 1."
)


class Input(NamedTuple):
    """A file that was read, and its index among the arguments."""

    file_index: int
    file: str
    measurement: "rgi.Measurement"


class Outcome(NamedTuple):
    """A result or an error, and the measurement if it is to be plotted."""

    files: tuple[str, ...]
    result: "rgi.Result | InputError"
    measurement: "rgi.Measurement | None" = None

    @property
    def is_rejected(self) -> bool:
        return isinstance(self.result, InputError)


@dataclass(frozen=True)
class Infer:
    """Find the room in each file of impulse responses."""

    files: Annotated[Positional[tuple[str, ...]], arg(metavar="FILE...")]
    """WAV, FLAC, SOFA, NumPy, MATLAB, HDF5, .ita or CSV; or a folder with a file a channel."""
    method: Method = "hybrid"
    """hybrid: the most accurate. network, crnn: a network alone. model: echoes within bounds."""
    fuse: bool = False
    """Treat the files as several microphone positions in one room."""
    json: bool = False
    """Print one line of JSON for each file, instead of a table."""
    plot: Annotated[Path | None, arg(metavar="OUT")] = None
    """Save a picture of the echoes and the room, as .png, .svg or .pdf."""
    export: Annotated[UseAppendAction[tuple[Path, ...]], arg(metavar="OUT")] = ()
    """Save as .json, .html, a mesh (.obj .stl .gltf .glb) or a plan (.svg .png .pdf .dxf)."""
    workers: Annotated[int | None, arg(metavar="N")] = None
    """Processes to use; by default up to 2, when there are enough files and cores."""
    reading: ReadingOptions = field(default_factory=ReadingOptions)
    solving: Solving = field(default_factory=Solving)
    bounds: Bounds = field(default_factory=Bounds)

    def run(self) -> int:
        if not self.files:
            raise InputError("name at least one file, as in: rgi infer room.wav --spacing 0.06")
        self.reading.check()
        all_indices = range(len(self.files))
        for indices in [all_indices] if self.fuse else [[index] for index in all_indices]:
            self._get_solver(tuple(indices)).check(len(indices))
        suffixes = iter(self._check_outputs())
        if self.fuse:
            outcomes = with_progress(self._fuse_files(), 1, "Finding the room")
        else:
            # `job` is pickled for every file, and needs `files` only to index
            # `microphone_distance`.
            job = replace(
                self, files=self.files if self.solving.microphone_distance else ()
            )._infer_file
            pending_outcomes = map_in_order(
                job, enumerate(self.files), len(self.files), self.workers
            )
            outcomes = with_progress(pending_outcomes, len(self.files), "Finding rooms")
        status = 0
        for outcome in outcomes:
            status |= not self._report_outcome(outcome, next(suffixes, ""))
            if is_stdout_closed() and not (self.export or self.plot):
                return 1
        return status

    @property
    def _solver(self) -> Solver:
        return Solver(self.method, self.solving, self.bounds)

    def _check_outputs(self) -> list[str]:
        """Validate the output paths before any work, and return each input's file name suffix."""
        outputs = [*self.export, *filter(None, [self.plot])]
        if not outputs:
            return []
        from rgi_jax.io.writers.provenance import check_replaceable

        for path in self.export:
            check_suffix(path)
        if self.plot:
            check_suffix(self.plot, PICTURE_SUFFIXES)
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise InputError(
                "two outputs have the same name. Use distinct --export and --plot paths."
            )
        suffixes = [""] if self.fuse or len(self.files) == 1 else _make_unique_suffixes(self.files)
        paths = [_with_suffix(path, suffix) for path in outputs for suffix in suffixes]
        check_replaceable(paths, "export", map(Path, self.files))
        return suffixes

    def _infer_file(self, numbered: tuple[int, str]) -> Outcome:
        read = self._read_file(*numbered)
        return read if isinstance(read, Outcome) else self._solve_inputs([read])

    def _read_file(self, index: int, file: str) -> Input | Outcome:
        try:
            allow_pair = self.fuse and self.solving.latency is not None
            return Input(index, file, self.reading.read(file, allow_pair))
        except InputError as error:
            return Outcome((file,), error)
        except MemoryError:
            return Outcome((file,), InputError(f"{file}: {OUT_OF_MEMORY_MESSAGE}"))

    def _solve_inputs(self, inputs: list[Input]) -> Outcome:
        indices, files, measurements = zip(*inputs, strict=True)
        try:
            result = self._get_solver(indices).solve(*measurements)
        # A solver failure on one file must not abort the others.
        except Exception as error:
            return Outcome(files, InputError(f"{', '.join(files)}: {_describe_error(error)}"))
        return Outcome(files, result, measurements[0] if self.plot else None)

    def _get_solver(self, indices: tuple[int, ...]) -> Solver:
        return self._solver.select_files(indices, len(self.files))

    def _fuse_files(self) -> Iterator[Outcome]:
        """Yield an error for each unusable file, then the fused result of the others."""
        usable: list[Input] = []
        for file in dict.fromkeys(self.files):
            read = self._read_file(self.files.index(file), file)
            if isinstance(read, Input) and usable:
                read = _resample_to_match(read, usable[0].measurement)
            if isinstance(read, Input):
                usable.append(read)
            else:
                yield read
        while usable:
            fused = self._solve_inputs(usable)
            rejections = (
                self._find_rejected_inputs(usable) if fused.is_rejected and len(usable) > 1 else []
            )
            if not rejections:
                yield fused
                return
            yield from rejections
            usable = [item for item in usable if (item.file,) not in {r.files for r in rejections}]

    def _find_rejected_inputs(self, inputs: list[Input]) -> list[Outcome]:
        """Return the inputs that fail individually. Preprocessing finds most of them cheaply."""
        from rgi_jax.measurement import MIN_CHANNELS

        if len(inputs[0].measurement.rirs) < MIN_CHANNELS:
            return []  # no position of a stereo pair can be solved alone
        suspects = [item for item in inputs if not _can_preprocess(item.measurement)]
        for group in (suspects, [item for item in inputs if item not in suspects]):
            outcomes = (self._solve_inputs([item]) for item in group)
            if rejections := [outcome for outcome in outcomes if outcome.is_rejected]:
                return rejections
        return []

    def _report_outcome(self, outcome: Outcome, suffix: str) -> bool:
        """Print `outcome` and write its output files. Return False if anything failed."""
        files, result, measurement = outcome
        plural = len(files) > 1 or (self.fuse and not outcome.is_rejected)
        source: dict[str, object] = {"files": files} if plural else {"file": files[0]}
        if isinstance(result, InputError):
            print_error(result)
            if self.json:
                print(json.dumps(source | {"error": str(result)}), flush=True)
            return False
        from rgi_jax.io.result_json import result_to_json
        from rgi_jax.table import format_report

        title = escape_control_characters(", ".join(files))
        text = (
            result_to_json(result, **source)
            if self.json
            else f"{title}\n\n{format_report(result)}\n"
        )
        print(text, flush=True)
        saves: list[tuple[Path, Callable[[Path], object]]]
        saves = [(path, partial(rgi.export, result, title=title)) for path in self.export]
        if self.plot and measurement:
            from rgi_jax.cli.summary_figure import save_summary_figure

            saves.append(
                (self.plot, lambda path: save_summary_figure(path, result, measurement, title))
            )
        saved = [_try_save(save, _with_suffix(path, suffix)) for path, save in saves]
        return all(saved)


def _try_save(save: Callable[[Path], object], path: Path) -> bool:
    try:
        save(path)
    except (InputError, MemoryError) as error:
        is_out_of_memory = isinstance(error, MemoryError)
        print_error(
            f"cannot write {path}: there is not enough memory." if is_out_of_memory else error
        )
        return False
    print_saved(path)
    return True


def _with_suffix(path: Path, suffix: str) -> Path:
    return path.with_stem(path.stem + suffix)


def _make_unique_suffixes(files: tuple[str, ...]) -> list[str]:
    """Return `-<stem>` for each file, or `-<number>-<stem>` if any two stems are equal."""
    names = [Path(file).absolute().stem for file in files]
    if max(Counter(name.casefold() for name in names).values()) > 1:
        return [f"-{number}-{name}" for number, name in enumerate(names, 1)]
    return [f"-{name}" for name in names]


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    # XLA's status.
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return OUT_OF_MEMORY_MESSAGE
    return f"the solver failed ({error!r}). This is a bug: please report it, with the file."


def _can_preprocess(measurement: "rgi.Measurement") -> bool:
    from rgi_jax.signal.preprocessing.pipeline import preprocess_recording

    assert measurement.array is not None  # `ReadingOptions` rejects a file without one
    try:
        preprocess_recording(measurement.rirs, measurement.fs, measurement.array)
    except Exception:
        return False
    return True


def _resample_to_match(read: Input, first: "rgi.Measurement") -> Input | Outcome:
    """Resample `read` to the sample rate of `first`, or reject it if their arrays differ."""
    from rgi_jax.io.readers.array_spec import is_same_array

    _, file, measurement = read
    if not is_same_array(measurement.array, first.array):
        cause = "its array differs from the first file's, so it cannot be fused."
        return Outcome((file,), InputError(f"{file}: {cause}"))
    if measurement.fs == first.fs:
        return read
    from scipy.signal import resample_poly

    rirs = resample_poly(measurement.rirs, round(first.fs), round(measurement.fs), axis=1)
    return read._replace(measurement=replace(measurement, rirs=rirs, fs=first.fs))
