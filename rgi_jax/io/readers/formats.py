"""Detecting a file's format from its content, and dispatching to the reader."""

import re
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from rgi_jax.errors import InputError
from rgi_jax.io.checks import check_file
from rgi_jax.io.readers.audio import NO_HEADER_MESSAGE
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.io.readers.rew import is_rew_export
from rgi_jax.io.readers.text import decode_text
from rgi_jax.measurement import Measurement

PROBE_BYTES = 16_384  # read from the start of a file to detect its format


class FileFormat(NamedTuple):
    """A supported format. Its module is imported on demand, to keep start-up short."""

    name: str
    module: str
    reader: str
    selectors: tuple[str, ...] = ()


SELECTORS = ("variable", "measurement")
AUDIO = FileFormat("audio", "audio", "read_responses")
REW = FileFormat("Room EQ Wizard", "rew", "read_rew")
COLUMNS = FileFormat("text", "columns", "read_columns")
NUMPY = FileFormat("NumPy", "numpy_files", "read_numpy", SELECTORS)
MATLAB = FileFormat("MATLAB", "matlab", "read_matlab", SELECTORS)
HDF5 = FileFormat("HDF5", "hdf5", "read_hdf5", SELECTORS)
SOFA = FileFormat("SOFA", "sofa", "read_sofa", ("measurement",))

SIGNATURES = {
    rb"RIFF|RIFX|RF64|riff|FORM|fLaC|caff": AUDIO,
    rb"\x93NUMPY|PK\x03\x04.{26}[^\x00]*?\.npy": NUMPY,
    rb"MATLAB |.{124}\x00\x01IM": MATLAB,
    rb"(.{512}|.{1024}|.{2048}|.{4096})?\x89HDF": HDF5,
}
# For a file with no signature, such as MATLAB version 4, or with a damaged one.
FORMATS_BY_SUFFIX = {".mat": MATLAB, ".ita": MATLAB, ".npy": NUMPY, ".npz": NUMPY, ".sofa": SOFA}
FORMATS_BY_SUFFIX |= {".h5": HDF5, ".hdf5": HDF5}

SAVE_ARRAYS = "Save plain arrays, as in numpy.savez(path, rirs=rirs, fs=fs)."
EXPORT_WAV = "Export the impulse responses as WAV."
PICKLED = f"pickled Python objects, which can run code and are never loaded. {SAVE_ARRAYS}"
# The signature of each unsupported format, and its name with a remedy. The first match applies.
UNSUPPORTED = {
    rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\x00]*data\.pkl": PICKLED,
    rb"PK\x03\x04.*(\[Content_Types\]|xl/|opendocument)|\xd0\xcf\x11\xe0": (
        "a spreadsheet workbook. Save the sheet as CSV."
    ),
    rb"PK\x03\x04.{26}([^\x00]*/)?\$": f"a pyfar archive. {EXPORT_WAV}",
    rb"PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar": (
        "a compressed archive. Unpack it, and pass the file or directory inside."
    ),
    rb"[#%] (Created by Octave|name: )|Octave-1-": (
        "data in Octave's native format. Save it again with: save -v7 name.mat"
    ),
    rb"\xac\xed\x00\x05": "a Room EQ Wizard project. Export its impulse responses as text.",
    rb"PIR\x00": "an ARTA impulse response. Open it in ARTA, and export it as WAV.",
    rb"....ftyp|\x1a\x45\xdf\xa3": f"an MP4 or Matroska stream, probably lossy. {EXPORT_WAV}",
    rb"version https://git-lfs": "a Git LFS pointer, not a measurement. Run git lfs pull.",
    rb"(?i:\s*<(!doctype )?html)": "a web page, not a measurement. Download it again.",
    rb"\s*(\{\s*\"|\[\s*[\[{])": f"JSON, which is not a response format. {SAVE_ARRAYS}",
    rb" +-1\s+(15|58|151|164)b?\s": f"Universal File Format (UFF) data. {EXPORT_WAV}",
}
RAW_SUFFIX = re.compile(r"\.(pcm|raw|dbl|[fs](16|24|32|64)(le|be)?)", re.I)
CONTROL_CHARACTER = re.compile(r"[\x01-\x08\x0e-\x19]")
UTF_16_BOMS = (b"\xff\xfe", b"\xfe\xff")


def read_file(path: Path, options: ReadOptions) -> Measurement:
    """Read one file in any supported format."""
    check_file(path)
    file_format = detect_format(path)
    unsupported = [name for name in SELECTORS if name not in file_format.selectors]
    options.reject_options(*unsupported, reason=f"{file_format.name} files have no such selector")
    read = getattr(import_module(f"{__package__}.{file_format.module}"), file_format.reader)
    try:
        return read(path, options)
    except (InputError, ImportError, PermissionError, MemoryError):
        raise
    except Exception as error:  # the parsers raise almost every exception type on a damaged file
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())[:120]
        raise InputError(
            f"the file is truncated, damaged or not a valid {file_format.name} file ({cause})."
        ) from error


def detect_format(path: Path) -> FileFormat:
    """Return the format of `path`, or raise `InputError` with the name of an unsupported one."""
    with path.open("rb") as file:
        prefix = file.read(PROBE_BYTES)
    suffix_format = FORMATS_BY_SUFFIX.get(path.suffix.lower(), AUDIO)
    for signature, file_format in SIGNATURES.items():
        if re.match(signature, prefix, re.DOTALL):
            is_sofa = b"SOFAConventions" in prefix or suffix_format is SOFA
            return SOFA if file_format is HDF5 and is_sofa else file_format
    text = decode_text(prefix)
    is_binary = not text or bool(CONTROL_CHARACTER.search(text))
    # The first samples of headerless PCM can equal any short signature, so this test comes first.
    if RAW_SUFFIX.fullmatch(path.suffix) and (is_binary or b"\0" in prefix):
        raise InputError(NO_HEADER_MESSAGE)
    for signature, description in UNSUPPORTED.items():
        if re.match(signature, prefix, re.DOTALL):
            raise InputError(f"the file holds {description}")
    if not is_binary or prefix.startswith(UTF_16_BOMS):
        return REW if is_rew_export(text) else COLUMNS
    return suffix_format
