"""Accuracy on public datasets of real recordings. Set RGI_MEASURED to their parent directory.

Any dataset with a `truth.json` is scored. That file holds `arguments` for `rgi infer`, and `rooms`
by name. A room has `files` to fuse, `facts` as more arguments, and `planes`, each with a `normal`,
a `distance`, a `tolerance` in metres and degrees, and whether it is a `wall` and is `audible`.
Three sets with no such file are laid out as docs/accuracy.md says.
"""

import io
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

import rgi_jax as rgi
from benchmarks.harness import print_table
from rgi_jax import cli
from rgi_jax.results.types import RELIABLE_DEGREES, RELIABLE_METRES

DECHORATE = "Di Carlo, Tandeitnik, Foy, Bertin, Deleforge and Gannot (Chutlhu/dEchorate, MIT)"
AUTHORS = {
    "dechorate": DECHORATE,
    "dechorate-six-arrays": DECHORATE,
    "dirha-living-room": (
        "Ravanelli, Svaizer, Omologo and colleagues, FBK (SHINE-FBK/DIRHA_English_wsj)"
    ),
    "kth-balder": "Elias Zea, KTH (eliaszea/RIRIS, GPL-3.0 or later)",
    "milan-office": "Mirco Pezzoli, Politecnico di Milano (polimi-ispl/rs-mnmf, GPL-3.0)",
    "r3vival": "Amengual Gari and colleagues, Meta (facebookresearch/R3VIVAL, CC BY 4.0)",
}
# Metres along the line and from it, fitted to the same responses. Its height is not known.
LONG_ARRAY_SOURCE = (-2.065, 1.5)
LABORATORY_TOLERANCE = (0.15, 5.0)  # its authors' two calibrations differ by up to 10 cm

Record = dict[str, Any]


def infer_walls(directory: Path, files: Sequence[str], arguments: Sequence[str]) -> list[Record]:
    """Return the walls that `rgi infer --json` prints, or none if it rejects the input."""
    with chdir(directory), redirect_stdout(io.StringIO()) as printed:
        cli.main(["infer", *files, "--json", *["--fuse"] * (len(files) > 1), *arguments])
    records = map(json.loads, printed.getvalue().splitlines())
    return [wall for record in records for wall in record.get("walls", {}).values()]


def is_matching_wall(plane: Record, wall: Record) -> bool:
    metres, degrees = plane.get("tolerance", (RELIABLE_METRES, RELIABLE_DEGREES))
    angle_error = np.degrees(np.arccos(np.clip(np.dot(plane["normal"], wall["normal"]), -1, 1)))
    return bool(abs(plane["distance"] - wall["distance"]) <= metres and angle_error <= degrees)


def score_dataset(directory: Path, truth: Record) -> Record:
    counts = np.zeros(5, int)
    for room in truth["rooms"].values():
        estimates = infer_walls(
            directory, room["files"], [*room.get("facts", ()), *truth["arguments"]]
        )
        walls = [plane for plane in room["planes"] if plane["wall"]]
        hits = np.array(
            [[is_matching_wall(plane, wall) for wall in estimates] for plane in walls], bool
        )
        reliable = np.array([wall["reliable"] for wall in estimates], bool)
        audible = hits[[plane["audible"] for plane in walls]]
        correct, correct_and_reliable = audible.any(axis=1), (audible & reliable).any(axis=1)
        wrong = reliable & ~hits.any(axis=0)
        counts += [
            not estimates,
            len(audible),
            correct.sum(),
            correct_and_reliable.sum(),
            wrong.sum(),
        ]
    headings = ("Refused", "Audible walls", "Right", "Right and reliable", "Reliable but wrong")
    return {"Set": directory.name, "Rooms": len(truth["rooms"])} | dict(
        zip(headings, counts, strict=True)
    )


def build_dechorate_truth(directory: Path) -> Record:
    """dEchorate's documented box, in the frame of each source."""
    documented = json.loads((directory / "documented.json").read_text())
    first, *_, last = np.array(documented["array"])
    centre, along = (first + last) / 2, (last - first) / np.linalg.norm(last - first)
    distances = np.append(centre, documented["room"] - centre)
    fixed = {"tolerance": LABORATORY_TOLERANCE, "wall": True, "audible": True}
    rooms = {}
    for name, source in sorted(documented["source"].items()):
        across = np.cross([0, 0, 1], along)
        across *= np.sign(across @ (source - centre))
        normals = np.vstack([np.eye(3), -np.eye(3)]) @ np.column_stack([along, across, [0, 0, 1]])
        planes = [
            {"normal": n, "distance": d} | fixed for n, d in zip(normals, distances, strict=True)
        ]
        rooms[name] = {"files": [name], "facts": ["--nearer", "floor"], "planes": planes}
    positions = map(str, documented["positions_along_array"])
    return {"arguments": ["--positions", *positions], "rooms": rooms}


def score_known_walls(directories: Sequence[Path]) -> Iterator[Record]:
    for directory in directories:
        if (truth := directory / "truth.json").exists():
            yield score_dataset(directory, json.loads(truth.read_text()))
        elif directory.name == "dechorate":
            yield score_dataset(directory, build_dechorate_truth(directory))


def score_known_positions(root: Path) -> Iterator[Record]:
    if (office := root / "milan-office").is_dir():
        documented = json.loads((office / "documented.json").read_text())
        positions = documented["microphone"]
        read = [
            rgi.read_measurement(office / name, spacing=documented["spacing"]) for name in positions
        ]
        *singles, fused = rgi.infer_many([*read, read], nearer="floor", progress=False)
        for (name, position), result in zip(positions.items(), singles, strict=True):
            yield format_position_row(f"milan-office, {name}", result, [position])
        yield format_position_row("milan-office, fused", fused, list(positions.values()))
    if (long_array := root / "kth-balder/balder.wav").exists():
        (result,) = rgi.infer_many([rgi.read_measurement(long_array, spacing=0.03)], progress=False)
        yield format_position_row("kth-balder", result, [LONG_ARRAY_SOURCE], to_line_coordinates)


def to_line_coordinates(point: Sequence[float]) -> tuple[float, float]:
    return point[0], np.hypot(*point[1:])


def format_position_row(
    name: str,
    result: rgi.Result | rgi.InputError,
    positions: Sequence[Any],
    to_coordinates: Callable = tuple,
) -> Record:
    """Format a table row. `to_coordinates` converts an estimate to the frame of `positions`."""
    if isinstance(result, rgi.InputError):
        raise SystemExit(f"error: {name}: {result}")
    reliable_names = [wall for wall, estimate in result.walls.items() if estimate.reliable]
    position_error = np.linalg.norm(
        np.subtract(list(map(to_coordinates, result.microphones)), positions), axis=1
    ).mean()
    return {
        "Recording": name,
        "Position error, cm": f"{100 * position_error:.0f}",
        "Floor, m": f"{result.walls['floor'].distance:.2f}",
        "Height, m": f"{result.height:.2f}",
        "Latency, ms": f"{1000 * result.latency:.2f}",
        "Reliable walls": ", ".join(reliable_names) or "none",
    }


def main() -> None:
    root = Path(os.environ.get("RGI_MEASURED", "measured"))
    if not root.is_dir():
        print(f"\nNo recordings in {root}: set RGI_MEASURED to their folder.")
        return
    directories = sorted(path for path in root.iterdir() if path.is_dir())
    print_table("Measured rooms whose walls are known", score_known_walls(directories))
    print_table("Measured rooms in which only the positions are known", score_known_positions(root))
    credited = (path.name for path in directories if path.name in AUTHORS)
    print_table("Who measured them", ({"Set": name, "By": AUTHORS[name]} for name in credited))


if __name__ == "__main__":
    main()
