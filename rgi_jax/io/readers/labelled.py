"""Directories of measurements with ground truth."""

from pathlib import Path

from rgi_jax.errors import InputError
from rgi_jax.io.checks import prefix_errors
from rgi_jax.io.json_values import read_json
from rgi_jax.io.known_rooms import check_truth
from rgi_jax.io.readers.audio import AUDIO_SUFFIXES
from rgi_jax.io.readers.names import get_natural_key
from rgi_jax.io.result_json import load_result, parse_result
from rgi_jax.result import Result

MEASUREMENT_SUFFIXES = (*AUDIO_SUFFIXES, ".sofa", ".mat", ".npz", ".ita", ".h5", ".hdf5")
MANIFEST = "truth.json"


def find_labelled_files(directory: Path) -> dict[Path, Result]:
    """Map each measurement in `directory` that has a ground truth to it, in natural order.

    The ground truth of `name.wav`, or of a subdirectory `name`, is `name.json` in the same
    directory, or else its entry under "rooms" in `truth.json`.

    Raises:
        InputError: If a ground truth is invalid, or no measurement has one.
    """
    with prefix_errors(directory):
        paths = sorted(directory.iterdir(), key=lambda path: get_natural_key(path.name))
    records = _read_manifest(directory / MANIFEST)
    truths = {}
    for path in paths:
        is_measurement = path.is_dir() or path.suffix.lower() in MEASUREMENT_SUFFIXES
        if path.name.startswith(".") or not is_measurement:
            continue
        truth_path = directory / f"{path.name if path.is_dir() else path.stem}.json"
        if truth_path.exists():
            truths[path] = load_truth(truth_path)
        elif path.name in records:
            with prefix_errors(f"{directory / MANIFEST}, {path.name}"):
                truths[path] = parse_result(records[path.name])
                check_truth(truths[path])
    if not truths:
        raise InputError(
            f"{directory}: no measurement has a ground truth, such as room.json for room.wav."
        )
    return truths


def load_truth(path: Path) -> Result:
    """Load a ground truth, and reject one that was written in another frame or unit."""
    truth = load_result(path)
    with prefix_errors(path):
        check_truth(truth)
    return truth


def _read_manifest(path: Path) -> dict:
    if not path.exists():
        return {}
    with prefix_errors(path):
        match read_json(path):
            case {"rooms": dict(rooms)}:
                return rooms
    return {}
