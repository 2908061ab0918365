"""MATLAB files: version 7.3, which is HDF5, and the earlier versions."""

import struct
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io

from rgi_jax.errors import InputError
from rgi_jax.io.limits import check_byte_count
from rgi_jax.io.readers.hdf5 import NUMERIC_CLASSES, read_hdf5
from rgi_jax.io.readers.ita import convert_ita_variables, is_ita_field
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.io.readers.variables import Variable, extract_measurement
from rgi_jax.measurement import Measurement

HEADER_BYTES = 128  # of a version 5 file
COMPRESSED_TAG = 15  # marks a zlib stream in a version 5 file
CONTAINER_CLASSES = ("struct", "cell")


def read_matlab(path: Path, options: ReadOptions) -> Measurement:
    """Read the responses from the variables of a MATLAB file."""
    if h5py.is_hdf5(path):
        return read_hdf5(path, options)
    check_byte_count(_count_uncompressed_bytes(path))
    return extract_measurement(convert_ita_variables(list(_iter_variables(path))), options)


def _iter_variables(path: Path) -> Iterator[Variable]:
    try:
        entries = scipy.io.whosmat(path, appendmat=False)
    except TypeError:  # whosmat fails on a string, a date or any other MATLAB object
        for name, value in _load_variables(path, None).items():
            if not name.startswith("__"):
                yield from _iter_fields(name, value)
        return

    def load_array(name: str) -> np.ndarray:
        return np.asarray(_load_variables(path, [name])[name])

    entries = [entry for entry in entries if not entry[0].startswith("__")]
    # Scalars are cheap, and a container's shapes are unknown until it is loaded.
    eager = [name for name, shape, kind in entries if kind in CONTAINER_CLASSES or shape == (1, 1)]
    loaded = _load_variables(path, eager) if eager else {}
    for name, shape, kind in entries:
        if kind in CONTAINER_CLASSES or (kind.startswith(NUMERIC_CLASSES) and name in eager):
            yield from _iter_fields(name, loaded[name])
        elif kind.startswith(NUMERIC_CLASSES):
            yield Variable(name, shape, partial(load_array, name))


def _load_variables(path: Path, names: list[str] | None) -> dict[str, Any]:
    # SciPy names every MATLAB object "None", and then warns about the duplicate name.
    with warnings.catch_warnings(action="ignore", category=scipy.io.matlab.MatReadWarning):
        return scipy.io.loadmat(path, appendmat=False, variable_names=names, simplify_cells=True)


def _iter_fields(name: str, value: Any) -> Iterator[Variable]:
    """Yield the numeric arrays in a loaded struct or cell, named by their MATLAB subscripts."""
    if isinstance(value, dict):
        for field, child in value.items():
            yield from _iter_fields(f"{name}.{field}", child)
    elif isinstance(value, scipy.io.matlab.mat_struct):  # an entry of a 2-D struct array
        yield from _iter_fields(name, {field: getattr(value, field) for field in value._fieldnames})
    elif isinstance(value, list):
        for number, child in enumerate(value, 1):
            yield from _iter_fields(f"{name}{{{number}}}", child)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        for index, child in np.ndenumerate(np.atleast_1d(value)):
            subscript = ",".join(str(component + 1) for component in index)
            yield from _iter_fields(f"{name}{{{subscript}}}", child)
    elif (kind := np.asarray(value).dtype.kind) in "fiu" or (kind == "c" and is_ita_field(name)):
        yield Variable(name, np.shape(value), partial(np.asarray, value), kind == "c")


def _count_uncompressed_bytes(path: Path) -> int:
    """Sum the variable sizes in a version 5 file. SciPy must load a struct to report its size."""
    byte_count = 0
    with path.open("rb") as file:
        tag_format = {b"IM": "<II", b"MI": ">II"}.get(file.read(HEADER_BYTES)[-2:])
        while tag_format and len(tag := file.read(8)) == 8:
            data_type, size = struct.unpack(tag_format, tag)
            end = file.tell() + size
            if end > path.stat().st_size:
                raise InputError("the file is truncated inside a variable. Copy it again.")
            if data_type == COMPRESSED_TAG:
                inner_tag = zlib.decompressobj().decompress(file.read(4096), 8)
                _, size = struct.unpack(tag_format, inner_tag)
            byte_count += size
            file.seek(end)
    return byte_count
