"""Save a result in the format that its file extension selects."""

import os
from pathlib import Path
from typing import Any

from rgi_jax.io.result_json import encode_json
from rgi_jax.io.suffixes import MESH_SUFFIXES, PICTURE_SUFFIXES, SUFFIXES, check_suffix
from rgi_jax.io.writers.atomic import write_atomically
from rgi_jax.io.writers.dxf import encode_dxf
from rgi_jax.io.writers.mesh import encode_mesh
from rgi_jax.io.writers.provenance import format_generator_name
from rgi_jax.result import Result


def export(result: Result, path: str | os.PathLike, *, title: str = "") -> None:
    """Save a result atomically, replacing any file at `path`.

    Args:
        result: The room to save.
        path: Its extension selects the format. `.json` loads with `load_result`. `.html` is a
            self-contained report. `.obj`, `.stl`, `.gltf` and `.glb` are a closed mesh in metres.
            `.svg`, `.png` and `.pdf` are a floor plan and a section with dimensions, and `.dxf`
            is the floor plan for CAD.
        title: Plain text for the heading of a report; by default the stem of `path`.

    Raises:
        InputError: If the extension is unknown, or `path` cannot be written.
    """
    suffix = check_suffix(Path(path), SUFFIXES)
    if suffix == ".json":
        write_atomically(path, encode_json(result))
    elif suffix == ".dxf":
        write_atomically(path, encode_dxf(result))
    elif suffix in MESH_SUFFIXES:
        write_atomically(path, encode_mesh(result, suffix))
    elif suffix == ".html":
        from rgi_jax.plot.html_report import render_html_report  # matplotlib is slow to import

        page = render_html_report(result, title or Path(path).stem, format_generator_name("export"))
        write_atomically(path, page.encode(errors="backslashreplace"))  # for undecodable names
    else:
        from rgi_jax.plot.figures import drawing

        save_figure(drawing(result), path)


def save_figure(figure: Any, path: str | os.PathLike) -> None:
    """Save a figure atomically, replacing any file at `path`.

    Args:
        figure: A matplotlib figure.
        path: A name that ends in `.png`, `.svg` or `.pdf`.

    Raises:
        InputError: If the extension is another one, or `path` cannot be written.
    """
    from rgi_jax.plot.rendering import encode_figure

    suffix = check_suffix(Path(path), PICTURE_SUFFIXES)
    metadata = {"Software" if suffix == ".png" else "Creator": format_generator_name("export")}
    write_atomically(path, encode_figure(figure, suffix, metadata))
