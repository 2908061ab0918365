"""Building a data set exactly once, safely under concurrency and interruption."""

import json
import shutil
import sys
from concurrent.futures import BrokenExecutor
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from data_builders.configs import CONFIGS, DataConfig, resolve_config
from rgi_jax.errors import InputError
from rgi_jax.io.paths import resolve_local_path


def prepare(config: str | DataConfig, data_dir: str | Path) -> Path:
    """Build a data set if it is missing. A concurrent caller waits for the first.

    Args:
        config: A key of `CONFIGS`, a `DataConfig`, or the name of a data set that was built.
        data_dir: The directory of the data sets.

    Returns:
        The directory for `tfds.builder_from_directory`, which exists only once it is complete.

    Raises:
        InputError: If the build fails, or the existing data set has another config.
    """
    root = resolve_local_path(data_dir).resolve()
    if isinstance(config, str) and config not in CONFIGS:
        return _find_built_dataset(config, root)
    config = resolve_config(config)
    directory = root / "rgi_rooms" / config.name / f"{config.format_version}.0.0"
    if others := set(directory.parent.glob("?.0.0")) - {directory}:
        raise InputError(f"{others.pop()} is another data set of that name. Use a new name.")
    try:
        if not directory.exists():
            _build_dataset(config, root, directory)
        stored = json.loads((directory / "metadata.json").read_bytes())
    except (OSError, json.JSONDecodeError) as error:
        raise InputError(f"cannot prepare the data set in {directory}: {error}") from error
    except BrokenExecutor as error:
        raise InputError(
            f"cannot prepare the data set in {directory}: a worker process was killed, "
            "possibly because memory ran out."
        ) from error
    if changed := config.list_changed_settings(stored):
        raise InputError(
            f"{directory} was built with another {', '.join(changed)}. "
            "Remove it, or use a new name."
        )
    return directory


def _find_built_dataset(name: str, root: Path) -> Path:
    built = {path.parent.name: path for path in sorted(root.glob("rgi_rooms/*/?.0.0"))}
    if name not in built:
        raise InputError(
            f"there is no data set {name!r}: choose from {', '.join(CONFIGS | built)}, or build it "
            f"in {root} with python -m data_builders NAME --base home."
        )
    return built[name]


def _build_dataset(config: DataConfig, root: Path, directory: Path) -> None:
    if sys.platform == "win32":
        raise InputError(
            "data sets need array_record, which lacks Windows support. Use --source fresh."
        )
    import tensorflow_datasets as tfds

    from data_builders.builder import RgiRooms

    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.parent / ".lock"), redirect_stdout(None):
        for abandoned in directory.parent.glob("incomplete.*"):
            shutil.rmtree(abandoned)
        offline = tfds.download.DownloadConfig(try_download_gcs=False)
        # Nothing is downloaded, but TFDS would create empty download directories.
        with TemporaryDirectory() as downloads:
            builder = RgiRooms(config, root)
            try:
                builder.download_and_prepare(download_dir=downloads, download_config=offline)
            except RuntimeError as error:  # how ArrayRecord reports a failed write
                raise OSError(str(error).splitlines()[0]) from error
