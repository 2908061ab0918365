"""The training loop: step, validate, save, and stop early or on request."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import numpy as np
from filelock import FileLock, Timeout

from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax.errors import InputError
from rgi_jax.io.paths import resolve_local_path
from rgi_jax.network import NetworkConfig, build_network, load_network
from rgi_jax.network.base import RoomNetwork
from rgi_jax.network.config import fill_legacy_defaults
from rgi_jax.network.cost_volume.model import CostVolumeNetwork
from rgi_jax.network.store import STEPS_DIRECTORY
from rgi_jax.network.trained import check_model
from rgi_jax.training import devices
from rgi_jax.training.checkpoints import (
    WEIGHTS_DIRECTORY,
    Checkpoints,
    Progress,
    read_latest_description,
)
from rgi_jax.training.config import SHIPPED_WEIGHTS, TrainConfig
from rgi_jax.training.curve import CURVE_FILE, save_learning_curve
from rgi_jax.training.logs import METRICS_FILE, Logs, print_status
from rgi_jax.training.rendered import RenderedSource, RoomSet
from rgi_jax.training.source import Batches
from rgi_jax.training.step import (
    TrainState,
    compute_learning_rate,
    compute_validation_metrics,
    initialize_state,
    train_step,
)

COST_VOLUME_SOURCES = ("mixture", "dataset", "measured")
CRNN_SOURCES = ("fresh", "dataset", "rendered", "measured")
MARKER_FILE = "rgi-run"
OUTPUT_NAMES = (STEPS_DIRECTORY, WEIGHTS_DIRECTORY, METRICS_FILE, CURVE_FILE)
PRECOMPILED_BATCHES = 2  # the mixture alternates between two shapes
MAX_QUEUED_STEPS = 2  # overlaps host and device work; more would only delay a stop


def train(
    config: TrainConfig,
    workdir: str | os.PathLike,
    dataset: str | os.PathLike | RoomSet | None = None,
    *,
    model: RoomNetwork | None = None,
) -> Progress:
    """Train on all devices, or resume the run in `workdir`. SIGTERM saves and returns early.

    Args:
        config: A preset, or one changed with `dataclasses.replace`.
        workdir: The output directory for checkpoints, logs and the best weights, in `weights`.
        dataset: For the `dataset` source, the directory that `data_builders.prepare` returned. For
            the `rendered` source, the rooms. For the `mixture`, a directory to cache rooms in.
        model: A custom module with its features and loss, instead of `config.network`.

    Returns:
        The progress at the last checkpoint.

    Raises:
        InputError: If the config or the data is unusable, `workdir` holds another run, the disk is
            full or the loss is not finite. The last checkpoint is preserved.
    """
    workdir = validate_workdir(workdir)
    check_model(model)
    config, variables = _resolve_initial_state(config, workdir, model)
    module = model or build_network(config.network)
    is_cost_volume = isinstance(module, CostVolumeNetwork)
    if config.source not in (COST_VOLUME_SOURCES if is_cost_volume else CRNN_SOURCES):
        raise InputError(
            f"source {config.source!r} cannot train a {type(module).__name__}: the cost-volume "
            f"network takes {', '.join(COST_VOLUME_SOURCES)}, and the others "
            f"{', '.join(CRNN_SOURCES)}. Choose a matching --preset."
        )
    try:
        with _lock_workdir(workdir):
            checkpoints = Checkpoints(workdir, config, model)
            if not checkpoints.progress.is_finished(config):
                source = _open_source(config, module, dataset)
                with closing(Logs(workdir, config, checkpoints.progress.step)) as logs:
                    _run_steps(
                        config,
                        _bind_objective(config, module, source),
                        variables,
                        source,
                        checkpoints,
                        logs,
                    )
            progress = checkpoints.progress
            if progress.is_finished(config):
                weights = checkpoints.export_best()
                print_status(
                    f"finished at step {progress.step}; step {progress.best_step} is in {weights}"
                )
            else:
                print_status(f"stopped at step {progress.step}; the same command resumes")
            return progress
    except OSError as error:
        raise InputError(
            f"cannot write in {workdir}: {error.strerror or error}. Its checkpoints are intact."
        ) from error


class _Objective(NamedTuple):
    """A network's pure functions: to its first state, through one step, and to its metrics."""

    initialize: Callable[[Any], TrainState]
    update: Callable[[TrainState, Any, Any], tuple[TrainState, jax.Array]]
    score: Callable[[Any, Any], dict[str, Any]]


def _bind_objective(config: TrainConfig, model: Any, source: Any) -> _Objective:
    batch, _ = next(source.iterate_validation())
    if isinstance(model, CostVolumeNetwork):
        from rgi_jax.training import cost_volume_step

        return _Objective(
            partial(cost_volume_step.initialize_state, config, model, batch),
            partial(cost_volume_step.train_step, config, model),
            partial(cost_volume_step.compute_validation_metrics, config, model),
        )

    def extract_examples(batch: Any) -> Any:
        return devices.trim_batch(source.extract_examples(batch), config.batch_size)

    features, _ = jax.eval_shape(extract_examples, batch)
    return _Objective(
        partial(initialize_state, config, model, features),
        partial(train_step, config, model, extract_examples),
        partial(compute_validation_metrics, model, extract_examples),
    )


def _run_steps(
    config: TrainConfig,
    objective: _Objective,
    variables: Any,
    source: Batches,
    checkpoints: Checkpoints,
    logs: Logs,
) -> None:
    replicated, progress = devices.get_replicated_sharding(), checkpoints.progress
    initialize = objective.initialize
    update = jax.jit(objective.update, donate_argnums=0, out_shardings=replicated)
    score = jax.jit(objective.score, out_shardings=replicated)
    if progress.step:
        print_status(f"resuming from step {progress.step}")
        template = jax.tree.map(
            lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(initialize, variables)
        )
        state = devices.copy_to_devices(checkpoints.restore_state(template), replicated)
    else:
        state = jax.jit(initialize, out_shardings=replicated)(jax.device_get(variables))

    batches = _compile_in_parallel(update, score, state, source, progress.step)
    losses: list[jax.Array] = []
    first_step = progress.step + 1
    with _capture_stop_signals() as stop_requested:
        for step, batch in enumerate(logs.time_batches(batches), first_step):
            rate = np.float32(compute_learning_rate(config, step - 1))
            state, loss = update(state, batch, rate)
            losses.append(loss)
            jax.block_until_ready(losses[-MAX_QUEUED_STEPS:][0])
            progress = replace(progress, step=step)
            should_validate = step % config.validate_every == 0 or step == config.steps
            should_log = should_validate or step % config.log_every == 0
            # Several hosts exchange stop requests only at steps that already synchronize them.
            should_stop = (should_log or jax.process_count() == 1) and devices.is_set_on_any_host(
                stop_requested()
            )
            if should_log or should_stop:
                mean = _average_losses(jax.device_get(losses))
                checkpoints.check_finite(f"the loss by step {step}", mean)
                logs.log_training(step, mean, float(rate))
                losses.clear()
            if step == first_step:
                logs.start_clock(step)
            if should_validate:
                means = _run_validation(partial(score, state.variables), source)
                checkpoints.check_finite(f"the validation loss at step {step}", means)
                progress = progress.record_validation(means["error_cm"])
                logs.log_validation(step, means, progress.best_step == step)
            if should_validate or should_stop:
                checkpoints.check_finite(f"the state at step {step}", jax.device_get(state))
                checkpoints.save(state, progress)
                if jax.process_index() == 0:
                    save_learning_curve(checkpoints.workdir)
            if should_stop or progress.is_finished(config):
                return


def _compile_in_parallel(
    update: Any, score: Any, state: TrainState, source: Batches, first_step: int
) -> Iterator[Any]:
    """Compile validation and each shape of the first batches at once; return all the batches."""
    batches = source.iterate_training(first_step)
    first = list(islice(batches, PRECOMPILED_BATCHES))
    distinct = {jax.tree.structure(batch): batch for batch in first}
    calls: list[tuple] = [(update, state, batch, np.float32(0)) for batch in distinct.values()]
    calls.append((score, state.variables, next(source.iterate_validation())[0]))
    with ThreadPoolExecutor(count_usable_cores()) as executor:
        futures = [executor.submit(function.lower(*args).compile) for function, *args in calls]
        for future in futures:
            future.result()
    return chain(first, batches)


def _average_losses(losses: list[np.ndarray]) -> float:
    """Return the mean without the rare batches that a step skips, or NaN if they are common."""
    is_finite = np.isfinite(losses)
    return float(np.mean(losses, where=is_finite)) if is_finite.mean() > 0.9 else np.nan


def _run_validation(
    score: Callable[[Any], dict[str, jax.Array]], source: Batches
) -> dict[str, float]:
    """Return the mean of each metric over the validation rooms."""
    totals: dict[str, float] = {}
    count = 0
    for batch, is_valid in source.iterate_validation():
        count += int(is_valid.sum())
        for name, values in jax.device_get(score(batch)).items():
            totals[name] = totals.get(name, 0.0) + float(values[is_valid].sum())
    return {name: total / count for name, total in totals.items()}


def _resolve_initial_state(
    config: TrainConfig, workdir: Path, model: RoomNetwork | None
) -> tuple[TrainConfig, Any]:
    """Return the effective config, and the initial variables of a new run or None.

    `config.initial` determines the architecture. A resumed run keeps its stored architecture and
    legacy defaults, even if the initial checkpoint has changed since.
    """
    variables, description = None, read_latest_description(workdir)
    if description:
        config = fill_legacy_defaults(config, description["config"])
    if config.initial is None:
        return config, None
    if description:
        architecture = NetworkConfig.from_record(description["config"]["network"])
    else:
        network = load_network(None if config.initial == SHIPPED_WEIGHTS else config.initial, model)
        variables = network.variables
        architecture = config.network if model else network.model.config
    overrides = {
        name: getattr(config.network, name) for name in ("conv_dropout", "dropout", "bfloat16")
    }
    return replace(config, network=replace(architecture, **overrides)), variables


def _open_source(
    config: TrainConfig, model: Any, dataset: str | os.PathLike | RoomSet | None
) -> Batches:
    """Construct the source. Imports are lazy, so that online simulation does not need TFDS."""
    if config.source == "fresh":
        from rgi_jax.training.fresh import FreshSource

        return FreshSource(config, model)
    is_cost_volume = isinstance(model, CostVolumeNetwork)
    if config.source == "measured":
        from rgi_jax.training.labelled import open_measured_source
        from rgi_jax.training.measured import MeasuredSource

        return open_measured_source(config) if is_cost_volume else MeasuredSource(config, model)
    if config.source == "rendered":
        if not isinstance(dataset, RoomSet):
            raise InputError(
                f"source 'rendered' needs a RoomSet as dataset, not {type(dataset).__name__}."
            )
        return RenderedSource(config, model, dataset)
    if dataset is None or isinstance(dataset, RoomSet):
        raise InputError(
            f"source {config.source!r} needs a directory as dataset, not {type(dataset).__name__}."
        )
    if config.source == "mixture":
        from rgi_jax.training.mixture import open_mixture_source

        return open_mixture_source(config, resolve_local_path(dataset))
    if is_cost_volume:
        from rgi_jax.training.labelled import open_dataset_source

        return open_dataset_source(config, resolve_local_path(dataset))
    from rgi_jax.training.dataset import DatasetSource

    return DatasetSource(config, model, dataset)


@contextmanager
def _lock_workdir(workdir: Path) -> Iterator[None]:
    """Exclude a second run, which would delete this run's temporary checkpoint as abandoned."""
    with ExitStack() as stack:
        if jax.process_index() == 0:
            workdir.mkdir(parents=True, exist_ok=True)
            _check_directory_rename(workdir)
            (workdir / MARKER_FILE).touch()
            try:
                stack.enter_context(FileLock(workdir / ".lock", timeout=0))
            except Timeout:
                raise InputError(f"another run is using {workdir}.") from None
        devices.is_set_on_any_host(False)  # a barrier until host 0 has created `workdir`
        yield


def _check_directory_rename(workdir: Path) -> None:
    """Fail now, rather than at the first checkpoint, if `workdir` cannot rename a directory."""
    with TemporaryDirectory(dir=workdir, prefix=".") as scratch:
        (source := Path(scratch, "source")).mkdir()
        (source / "file").touch()
        try:
            source.rename(source.with_name("target"))
        except OSError as error:
            raise InputError(
                f"the file system of {workdir} cannot rename a directory ({error.strerror}), "
                "which checkpoints need. If it is a mounted bucket, train in a local directory "
                "and copy it to the bucket."
            ) from error


def validate_workdir(workdir: str | os.PathLike) -> Path:
    """Return `workdir` as a path.

    Raises:
        InputError: If it is a URL or a file, or has foreign files among `OUTPUT_NAMES`.
    """
    workdir = resolve_local_path(workdir)
    if os.path.lexists(workdir) and not workdir.is_dir():
        raise InputError(f"{workdir} is a file. Choose a directory for the run.")
    existing_names = [name for name in OUTPUT_NAMES if os.path.lexists(workdir / name)]
    if existing_names and not os.path.lexists(workdir / MARKER_FILE):
        raise InputError(
            f"{workdir / existing_names[0]} is not from train.py. Choose another workdir."
        )
    return workdir


def _list_stop_signals() -> list[signal.Signals]:
    """Return SIGTERM, SIGINT and, unless `nohup` ignores it, SIGHUP."""
    handles_hangup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([signal.SIGHUP] if handles_hangup else [])]


@contextmanager
def _capture_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a stop signal arrived, so that the loop can save."""
    stop_requested = threading.Event()
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread may handle signals
            for signal_number in _list_stop_signals():
                previous = signal.signal(signal_number, lambda *_: stop_requested.set())
                stack.callback(signal.signal, signal_number, previous or signal.SIG_DFL)
        yield stop_requested.is_set
