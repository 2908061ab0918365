"""A run's checkpoints: the latest, for resuming, and the best, for inference."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from rgi_jax.errors import InputError
from rgi_jax.network import store
from rgi_jax.network.base import RoomNetwork, describe_module
from rgi_jax.training.config import TrainConfig, list_differences, restrict_record
from rgi_jax.training.step import TrainState

WEIGHTS_DIRECTORY = "weights"
SPACE_FACTOR, SPACE_MARGIN = 2, 2**20  # an upper bound, with TensorStore's indexes and metadata


@dataclass(frozen=True)
class Progress:
    """A run's step count and early-stopping state.

    Attributes:
        step: The number of optimiser steps taken.
        best_step: The step with the lowest mean validation E_d. The loss is not used, because it
            rewards narrow components more than selecting the correct reflection.
        best_error_cm: That E_d.
        stale: The number of validations since `best_step`.
    """

    step: int = 0
    best_step: int | None = None
    best_error_cm: float | None = None
    stale: int = 0

    def record_validation(self, error_cm: float) -> "Progress":
        """Return the progress after a validation with the mean E_d `error_cm`."""
        if self.best_error_cm is None or error_cm < self.best_error_cm:
            return Progress(self.step, self.step, error_cm)
        return replace(self, stale=self.stale + 1)

    def is_finished(self, config: TrainConfig) -> bool:
        """Return whether `config.steps` or the early-stopping limit is reached."""
        return self.step >= config.steps or self.stale >= (config.patience or np.inf)


class Checkpoints:
    """Saves and restores a run. Orbax commits a checkpoint by renaming, then deletes older ones."""

    def __init__(self, workdir: Path, config: TrainConfig, model: RoomNetwork | None) -> None:
        """Open the run in `workdir`; `model` is the custom module, if any.

        Raises:
            InputError: If the stored run has another config or module.
        """
        self.workdir, self._record, self._model = (
            workdir.resolve(),
            config.to_record(),
            describe_module(model),
        )
        self._directory = self.workdir / store.STEPS_DIRECTORY
        self.progress = self._restore_progress()
        best = policies.BestN(get_metric_fn=_get_error_cm, reverse=True, n=1)
        options = ocp.CheckpointManagerOptions(
            best_fn=_get_error_cm,
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(1), best]),
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(self._directory, options=options)

    def restore_state(self, template: TrainState) -> TrainState:
        """Return the latest state as NumPy arrays, structured like `template`."""
        checkpoint = self._directory / str(self.progress.step)
        return TrainState(
            np.int32(self.progress.step),  # type: ignore[arg-type]
            store.read_tree(checkpoint, "variables", template.variables),
            store.read_tree(checkpoint, "optimizer", template.optimizer),
        )

    def save(self, state: TrainState, progress: Progress) -> None:
        """Save `state` at `progress.step`, retaining only the latest and the best checkpoint."""
        arguments = self._build_arguments(
            progress, variables=state.variables, optimizer=state.optimizer
        )
        is_best = progress.best_step == progress.step
        metrics = {"error_cm": progress.best_error_cm if is_best else sys.float_info.max}
        with self._guard_write(state):
            self._manager.save(progress.step, args=arguments, metrics=metrics, force=True)
        self.progress = progress

    def export_best(self) -> Path:
        """Write the best weights without optimiser state, and return their directory."""
        variables = store.read_tree(store.find_checkpoint(self.workdir), "variables")
        arguments = self._build_arguments(self.progress, variables=variables)
        with (
            self._guard_write(variables),
            ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as writer,
        ):
            writer.save(self.workdir / WEIGHTS_DIRECTORY, arguments, force=True)
        return self.workdir / WEIGHTS_DIRECTORY

    def check_finite(self, label: str, values: object) -> None:
        """Raise an `InputError` that names `label` if any leaf of `values` is not finite."""
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
            raise self._make_error(
                f"{label} is not finite; try a lower learning rate in a new workdir"
            )

    def _make_error(self, cause: str) -> InputError:
        step = self.progress.step
        status = (
            f"The checkpoint of step {step} is intact" if step else "There is no checkpoint yet"
        )
        return InputError(f"{cause}. {status} in {self.workdir}.")

    @contextmanager
    def _guard_write(self, tree: object) -> Iterator[None]:
        """Probe for free space first: on a full disk, each Orbax thread prints a traceback."""
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
        try:
            with TemporaryFile(dir=self.workdir) as probe:
                probe.write(bytes(SPACE_FACTOR * size + SPACE_MARGIN))
            yield
        except Exception as error:  # Orbax raises TensorStore's failures under several types
            raise self._make_error(
                f"cannot save a checkpoint ({store.summarize_error(error)})"
            ) from error

    def _build_arguments(self, progress: Progress, **trees: object) -> ocp.args.Composite:
        description = {"config": self._record, "model": self._model}
        return store.build_save_arguments(description | {"progress": asdict(progress)}, **trees)

    def _restore_progress(self) -> Progress:
        description = read_latest_description(self.workdir)
        if description is None:
            return Progress()
        stored_record = description["config"] | {"model": description.get("model")}
        if changed := list_differences(stored_record, self._record | {"model": self._model}):
            more = f"; and {len(changed) - 3} more" if len(changed) > 3 else ""
            raise InputError(
                f"{self.workdir} holds a run with another config: {'; '.join(changed[:3])}{more}. "
                "Repeat that run's options to resume it, or choose a new workdir."
            )
        # Omit fields that the run predates, so that `fill_legacy_defaults` still detects them.
        self._record = restrict_record(self._record, description["config"])
        return Progress(**description["progress"])


def read_latest_description(workdir: Path) -> dict[str, Any] | None:
    """Return the description of the latest checkpoint in `workdir`, or None if there is none."""
    directory = workdir / store.STEPS_DIRECTORY
    steps = store.list_saved_steps(directory)
    return store.read_description(directory / str(steps[-1])) if steps else None


def _get_error_cm(metrics: dict[str, float]) -> float:
    return metrics["error_cm"]
