"""HDF5 files: flat, nested, and those of Acoular, Octave and MATLAB version 7.3."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.io.readers.ita import convert_ita_variables, is_ita_field
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.io.readers.text import NUMBER
from rgi_jax.io.readers.variables import Variable, extract_measurement
from rgi_jax.measurement import Measurement

MAX_NODES = 20_000  # listing takes about 0.1 ms for each
NUMERIC_CLASSES = ("double", "single", "int", "uint")
INTERNAL_ATTRIBUTES = (
    "MATLAB_", "H5PATH", "OCTAVE_", "_N", "DIMENSION_", "REFERENCE_", "EXTDIM", "NROWS"
)  # fmt: skip


def read_hdf5(path: Path, options: ReadOptions) -> Measurement:
    """Read the responses from the datasets and attributes of an HDF5 file."""
    with h5py.File(path, "r") as file:
        variables = list(_iter_variables("", file, set()))
        return extract_measurement(convert_ita_variables(variables), options)


def _iter_variables(name: str, node: Any, visited: set[Any]) -> Iterator[Variable]:
    """Yield the numeric arrays under `node`. Soft and external links are not followed."""
    if isinstance(node, h5py.Group) and node.id in visited:
        return
    visited.add(node.id)
    _check_node_count(len(visited))
    attribute_names = list(node.attrs)
    yield from _iter_attributes(name, node, attribute_names)
    if isinstance(node, h5py.Group):
        for key in node:
            # "#refs#" holds the contents of MATLAB cells, which are visited through the cells.
            if key.startswith("#") or not isinstance(node.get(key, getlink=True), h5py.HardLink):
                continue
            is_octave_wrapper = key == "value" and "OCTAVE_NEW_FORMAT" in attribute_names
            child_name = name if is_octave_wrapper else f"{name}.{key}".lstrip(".")
            yield from _iter_variables(child_name, node[key], visited)
    elif isinstance(node, h5py.Dataset) and node.shape is not None:
        if h5py.check_ref_dtype(node.dtype):
            yield from _iter_cells(name, node, visited)
        else:
            yield from _iter_dataset(name, node, attribute_names)


def _check_node_count(node_count: int) -> None:
    if node_count > MAX_NODES:
        raise InputError(f"the file holds over {MAX_NODES:,} arrays. Save one measurement only.")


def _iter_attributes(name: str, node: Any, attribute_names: list[str]) -> Iterator[Variable]:
    for key in attribute_names:
        if not key.startswith(INTERNAL_ATTRIBUTES):
            value = np.asarray(node.attrs[key])
            if value.dtype.kind in "SU" and value.size == 1:
                text = value.item().decode("latin-1") if value.dtype.kind == "S" else value.item()
                value = np.asarray(
                    float(text) if "," not in text and NUMBER.fullmatch(text) else None
                )
            if value.dtype.kind in "fiu":
                yield Variable(f"{name}.{key}".lstrip("."), value.shape, partial(np.asarray, value))


def _iter_cells(name: str, node: Any, visited: set[Any]) -> Iterator[Variable]:
    """Yield the entries of a cell as `name{k}`, or of a struct array's field as `name{k}.field`."""
    _check_node_count(node.size)
    is_field = "MATLAB_class" not in node.attrs and "." in name
    parent, dot, field = name.rpartition(".") if is_field else (name, "", "")
    for index, reference in np.ndenumerate(np.atleast_1d(np.squeeze(node[()].T))):
        if reference:
            subscript = ",".join(str(component + 1) for component in index)
            entry_name = f"{parent}{{{subscript}}}{dot}{field}"
            yield from _iter_variables(entry_name, node.file[reference], visited)


def _iter_dataset(name: str, node: Any, attribute_names: list[str]) -> Iterator[Variable]:
    if "MATLAB_class" not in attribute_names:
        if node.dtype.kind in "fiu":
            yield Variable(name, node.shape, partial(_load_dataset, node))
        elif node.dtype.kind == "O" and node.ndim == 1 and _is_ragged(node):
            _check_node_count(node.size)
            for number, row in enumerate(_load_dataset(node), 1):
                yield Variable(f"{name}{{{number}}}", row.shape, partial(np.asarray, row))
        return
    # MATLAB is column-major, and also stores text and logicals as integers.
    if not np.asarray(node.attrs["MATLAB_class"]).astype(str).item().startswith(NUMERIC_CLASSES):
        return
    if "MATLAB_empty" in attribute_names:
        yield Variable(name, (0,), partial(np.zeros, 0))
    elif node.dtype.kind in "fiu":
        yield Variable(name, node.shape[::-1], lambda: _load_dataset(node).T)
    elif node.dtype.names == ("real", "imag") and is_ita_field(name):
        dtype = np.result_type(node.dtype["real"], np.complex64)
        yield Variable(name, node.shape[::-1], lambda: _load_dataset(node).view(dtype).T, True)


def _is_ragged(node: Any) -> bool:
    element_type = h5py.check_vlen_dtype(node.dtype)
    return isinstance(element_type, np.dtype) and element_type.kind in "fiu"


def _load_dataset(node: Any) -> np.ndarray:
    layout = node.id.get_create_plist()
    if layout.get_external_count() or node.is_virtual:
        raise InputError(f"dataset {node.name} is stored in external files. Save it in this file.")
    for code, *_, name in map(layout.get_filter, range(layout.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"dataset {node.name} is compressed with {name.decode('latin-1') or code}, which "
                "h5py does not support. Save it with gzip, or uncompressed."
            )
    return np.asarray(node[()])
