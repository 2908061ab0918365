"""`rgi report`: print or export a saved result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, UseAppendAction, arg

import rgi_jax as rgi
from rgi_jax.cli.terminal import escape_control_characters, print_saved

DEFAULT_FS = 48_000  # only selects the octave bands that are listed as not measured


@dataclass(frozen=True)
class Report:
    """Write a saved result as an HTML report, a drawing or a mesh, or print its table."""

    result: Annotated[Positional[Path], arg(metavar="RESULT.json")]
    """From `rgi infer --export RESULT.json` or `--json`, or a known room."""
    out: Annotated[UseAppendAction[tuple[Path, ...]], arg(metavar="FILE")] = ()
    """Save as .html, .json, .dxf, a mesh (.obj .stl .gltf .glb) or a plan (.svg .png .pdf)."""

    def run(self) -> int:
        from rgi_jax.acoustics import analyze_room
        from rgi_jax.io.suffixes import SUFFIXES, check_suffix
        from rgi_jax.io.writers.provenance import check_replaceable

        suffixes = [check_suffix(path, SUFFIXES) for path in self.out]
        result = rgi.load_result(self.result)
        check_replaceable(self.out, "export", [self.result])
        if not self.out:
            print("\n".join(map(escape_control_characters, str(result).split("\n"))))
        for path, suffix in zip(self.out, suffixes, strict=True):
            # The reflection paths and the modes follow from the geometry alone.
            needs_paths = suffix == ".html" and result.acoustics is None
            content = analyze_room(result, [], DEFAULT_FS) if needs_paths else result
            rgi.export(content, path, title=escape_control_characters(self.result.name))
            print_saved(path)
        return 0
