"""NumPy .npy and .npz files, read without unpickling."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from rgi_jax.errors import InputError
from rgi_jax.io.readers.formats import PICKLED
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.io.readers.variables import Variable, extract_measurement
from rgi_jax.measurement import Measurement

Opener = Callable[[], IO[bytes]]


def read_numpy(path: Path, options: ReadOptions) -> Measurement:
    """Read the responses from the array of an .npy file or the arrays of an .npz file."""
    with path.open("rb") as file:
        prefix = file.read(len(npy.MAGIC_PREFIX))
    if prefix == npy.MAGIC_PREFIX:
        options.reject_options("variable", reason="an .npy file holds one unnamed array")
        return _read_arrays({"array": lambda: path.open("rb")}, options)
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        openers = {name.removesuffix(".npy"): partial(archive.open, name) for name in members}
        return _read_arrays(dict(openers), options)


def _read_arrays(openers: dict[str, Opener], options: ReadOptions) -> Measurement:
    headers = {name: _read_header(opener) for name, opener in openers.items()}
    variables = [
        Variable(name.replace("/", "."), shape, partial(_load_array, openers[name]))
        for name, (shape, dtype) in headers.items()
        if dtype.kind in "fiu"
    ]
    if all(len(variable.shape) < 2 for variable in variables):
        if any(dtype.hasobject for _, dtype in headers.values()):
            raise InputError(f"the file holds {PICKLED}")
        if any(dtype.kind == "c" for _, dtype in headers.values()):
            raise InputError("the matrix is complex. Save impulse responses, not spectra.")
    return extract_measurement(variables, options)


def _read_header(opener: Opener) -> tuple[tuple[int, ...], np.dtype]:
    with opener() as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    return shape, dtype


def _load_array(opener: Opener) -> np.ndarray:
    with opener() as file:
        return npy.read_array(file, allow_pickle=False)
