"""`rgi demo`: simulate a room, estimate it, and compare the estimate with the ground truth."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import rgi_jax as rgi
from rgi_jax.cli.simulation_options import SimulationOptions
from rgi_jax.cli.solving import Method
from rgi_jax.cli.terminal import print_saved, show_progress
from rgi_jax.errors import InputError
from rgi_jax.io.suffixes import PICTURE_SUFFIXES, check_suffix
from rgi_jax.io.writers.atomic import find_unused_path

DEFAULT_PLOT_PATH = Path("rgi-demo.png")
DEFAULT_POSITIONS, MAX_POSITIONS = 3, 16


@dataclass(frozen=True)
class Demo:
    """Simulate a lived-in room, find it from its responses, and show it beside the truth."""

    method: Method = "hybrid"
    """How to find the room."""
    fuse: Annotated[int | None, arg(metavar="N")] = None
    """From how many positions of the microphone; by default 3, if the method can fuse them."""
    plot: Annotated[Path | None, arg(metavar="OUT")] = None
    """Where to save the picture; by default rgi-demo.png, numbered if that exists."""
    recording: SimulationOptions = field(default_factory=SimulationOptions)

    def run(self) -> int:
        import numpy as np

        from rgi_jax.cli.summary_figure import save_summary_figure
        from rgi_jax.io.writers.provenance import check_replaceable
        from rgi_jax.metrics import wall_errors
        from rgi_jax.table import format_report

        path = self.plot or find_unused_path(DEFAULT_PLOT_PATH)
        check_suffix(path, PICTURE_SUFFIXES)
        check_replaceable([path], "export")
        positions = self.fuse
        if positions is None:
            positions = DEFAULT_POSITIONS if self.method in ("hybrid", "network") else 1
        if not 1 <= positions <= MAX_POSITIONS:
            raise InputError(f"--fuse must be from 1 to {MAX_POSITIONS}, not {positions}.")
        recording = self._resolve_simulation_options()
        with show_progress("Simulating a room"):
            (example,) = recording.examples(1, positions=positions)
        measurement, truth = example.measurements[0], example.truth
        rirs = [item.rirs for item in example.measurements]
        # Users are advised to measure the floor distance. The crnn method accepts no bounds.
        floor = round(truth.walls["floor"].distance, 2)
        bounds = None if self.method == "crnn" else rgi.WallBounds(floor=floor)
        with show_progress("Finding the room"):
            result = rgi.fuse(
                rirs, recording.fs, recording.array(), method=self.method, bounds=bounds
            )
        errors = wall_errors(result.room, truth.room)
        title = (
            f"A simulated room, from {positions} position{'s' * (positions > 1)}"
            f"{'' if bounds is None else f' and --floor {floor}'}: "
            f"{errors.right.sum()} of {len(errors.right)} walls right, "
            f"off by {100 * np.median(errors.distance):.2f} cm in the median"
        )
        print(f"{title}\n\n{format_report(result, truth)}\n", flush=True)
        with show_progress("Drawing"):
            save_summary_figure(path, result, measurement, title, truth)
        print_saved(path)
        return 0

    def _resolve_simulation_options(self) -> SimulationOptions:
        """Default to the `home` setting, or to `study` if `--elements` is given."""
        options = self.recording
        if options.setting or options.realistic or options.furnished:
            return options
        return replace(options, setting="study" if options.elements else "home")
