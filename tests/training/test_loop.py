"""The training loop: convergence, outputs and fault tolerance."""

import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock
from matplotlib.image import imread
from tensorboardX.proto.event_pb2 import Event

from rgi_jax import InputError
from rgi_jax.network import load_network, store
from rgi_jax.training import PRESETS, FreshConfig, loop, read_metrics
from rgi_jax.training.checkpoints import Progress
from tests.training.runs import (
    assert_same_final_state,
    list_steps,
    read_series,
    wait_for_exit,
    wait_until,
)

WITHOUT_DATA_LIBRARIES = (
    "import sys; sys.modules.update(tensorflow_datasets=None, grain=None, pyroomacoustics=None)"
)
CLOSED_PIPE = "import os; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 2)"
FULL_DISK = """
import os, resource
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "inf"  # protects the shared cache
"""


def test_loss_falls_and_the_weights_load(uninterrupted, example):
    losses = read_series(uninterrupted)
    validated = read_series(uninterrupted, "validation/loss")
    assert len(losses) == 24 and losses[-4:].mean() < losses[:4].mean() - 1
    assert len(validated) == 4 and validated[-1] < validated[0]
    measurement = example.measurement
    from_workdir, exported = (
        load_network(path).predict(measurement.rirs, measurement.fs, measurement.array)
        for path in (uninterrupted, uninterrupted / "weights")
    )
    np.testing.assert_equal(tuple(from_workdir), tuple(exported))


def test_tensorboard_events_and_learning_curve_are_written(uninterrupted):
    (path,) = (uninterrupted / "tensorboard").iterdir()
    data, losses = path.read_bytes(), []
    while data:  # a TFRecord is a length, a checksum, the event and another checksum
        end = 12 + int.from_bytes(data[:8], "little")
        values, data = Event.FromString(data[12:end]).summary.value, data[end + 4 :]
        losses += [value.simple_value for value in values if value.tag == "train/loss"]
    np.testing.assert_allclose(losses, read_series(uninterrupted), rtol=1e-6)
    assert imread(uninterrupted / "learning-curve.png").std() > 0.05


@pytest.fixture(scope="module")
def stopped(run, tmp_path_factory):
    """A run that got SIGTERM in its ninth step."""
    workdir, log = tmp_path_factory.mktemp("stopped"), loop.Logs.log_training

    def log_and_signal(logs, step, *values):
        log(logs, step, *values)
        if step == 8:
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.Logs, "log_training", log_and_signal)
        assert run(workdir) == 128 + signal.SIGTERM
    return workdir


@pytest.fixture
def resumable(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def test_run_resumes_exactly_after_sigterm_full_disk_and_sigkill(
    resumable, uninterrupted, run, start
):
    """One run has every fault in turn, because each start of train.py traces the step again."""
    assert list_steps(resumable) == [6, 9]  # the best and the latest
    stderr = wait_for_exit(start(resumable, preamble=FULL_DISK), 1)
    assert "Traceback" not in stderr and "resuming from step 9" in stderr
    assert "error: cannot save a checkpoint" in stderr and "step 9 is intact" in stderr

    def is_saving():
        return list_steps(resumable)[-1] > 9 and any(resumable.glob("checkpoints/*tmp*"))

    process = start(resumable, preamble=WITHOUT_DATA_LIBRARIES)
    wait_until(is_saving, process)
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)

    assert list_steps(resumable)[-1] < 24 and run(resumable) == 0
    assert_same_final_state(resumable, uninterrupted)
    assert not any(resumable.glob("checkpoints/*tmp*"))


def test_run_resumes_on_four_devices_with_standard_error_closed(resumable, uninterrupted, start):
    shutil.rmtree(resumable / "checkpoints" / "9")  # the records after step 6 must be replaced
    earlier_records = [record for record in read_metrics(resumable) if record["step"] <= 6]
    assert wait_for_exit(start(resumable, devices=4, preamble=CLOSED_PIPE)) == ""
    # The records include timings, so a restart from step 0 would change them.
    assert read_metrics(resumable)[: len(earlier_records)] == earlier_records
    # Rounding can switch an untrained network's selected peak, which changes some batch losses.
    differences = abs(read_series(resumable) - read_series(uninterrupted))[6:]
    assert differences[:3].max() < 2e-3 and np.median(differences) < 2e-3


def test_a_non_finite_loss_stops_the_run(resumable, run, capsys, monkeypatch):
    restore_state = loop.Checkpoints.restore_state

    def restore_with_nan(*arguments):
        state = restore_state(*arguments)
        state.variables["params"]["Dense_1"]["bias"][0] = np.nan
        return state

    monkeypatch.setattr(loop.Checkpoints, "restore_state", restore_with_nan)
    assert run(resumable) == 1
    assert "loss by step 10 is not finite" in capsys.readouterr().err
    assert list_steps(resumable) == [6, 9]


def test_early_stopping_keeps_the_best_step(resumable, run, monkeypatch):
    latest = resumable / "checkpoints" / "9"
    text = (latest / store.DESCRIPTION).read_text()
    (latest / store.DESCRIPTION).write_text(text.replace('"stale": 0', '"stale": 7'))
    worse = {"loss": -9.0, "error_cm": 999.0, "error_deg": 1.0}
    monkeypatch.setattr(loop, "_run_validation", lambda *_: worse)
    assert run(resumable) == 0
    assert list_steps(resumable) == [6, 18] and store.find_checkpoint(resumable).name == "6"


def test_early_stopping_counts_from_the_best_validation():
    config, progress, is_finished = replace(PRESETS["paper"], patience=2), Progress(), []
    for step, error_cm in enumerate([3, 4, 2, 2, 5], 1):
        progress = replace(progress, step=step).record_validation(error_cm)
        is_finished.append(progress.is_finished(config))
    assert is_finished == [False] * 4 + [True] and progress.best_step == 3


def test_a_finished_run_is_not_trained_again(uninterrupted, run, tmp_path):
    workdir = shutil.copytree(uninterrupted, tmp_path / "run")
    assert run(workdir, "--log-every", 5) == 0
    assert_same_final_state(workdir, uninterrupted)


def test_partially_deleted_checkpoint_is_ignored(uninterrupted, run, tmp_path):
    workdir = shutil.copytree(uninterrupted, tmp_path / "run")
    (workdir / "checkpoints" / "3" / "optimizer").mkdir(parents=True)
    assert run(workdir) == 0 and list_steps(workdir)[-1] == 24
    assert store.find_checkpoint(workdir).name == store.find_checkpoint(uninterrupted).name


def test_changed_config_is_rejected(resumable, stopped, run, capsys):
    assert run(resumable, "--fresh.prior.front", 3, 5) == 1
    assert "fresh.prior.front was [2.5, 6.0] and is now [3.0, 5.0]" in capsys.readouterr().err
    assert_same_final_state(resumable, stopped)


def test_locked_workdir_is_rejected(run, tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert run(tmp_path) == 1
    assert "another run" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["weights/mine.txt", "metrics.jsonl", "checkpoints/7/model.pt"])
def test_foreign_files_in_the_workdir_are_preserved(run, tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine\n")
    assert run(tmp_path) == 1
    assert "not from train.py" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine\n"


@pytest.mark.parametrize(
    "fields",
    [{"positions": (0, 0.2, 0.1, 0.3)}, {"channels": 2}, {"device": 0.8, "furnished": 0.8}],
)
def test_invalid_simulation_config_is_rejected(fields):
    with pytest.raises(InputError):
        FreshConfig(**fields)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--steps 0", "steps must be at least 1"),
        ("--learning-rate nan", "finite"),
        ("--batch-size 7", "multiple of the batch size"),
        ("--fresh.prior.side 0.1 0.2", "no room fits"),
        ("--fresh.prior.front 14 20", "beyond the map"),
        ("--source dataset --dataset other", "no data set"),
        ("--source measured", "--measured.folder"),
        ("--initial nowhere", "neither a checkpoint"),
        ("--workdir gs://bucket/run", "gs://bucket/run is a URL"),
        ("--source dataset --data-dir s3://bucket", "s3://bucket is a URL"),
        ("--source rendered --dataset soundbar", "needs --source dataset"),
        ("--fresh.prior.shapes l", "six walls"),
        ("--hosts 2", "ADDRESS:PORT"),
    ],
)
def test_invalid_option_gives_a_one_line_error(run, tmp_path, capsys, options, cause):
    assert run(tmp_path, *options.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
