"""Building data sets, and reading them back with TFDS alone."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from scipy import signal

import data_builders
import rgi_jax as rgi
from data_builders import generation
from rgi_jax.geometry import compute_first_order_images

pytestmark = pytest.mark.skipif(
    sys.platform == "win32", reason="array_record has no wheel for Windows"
)

TINY = replace(data_builders.CONFIGS["paper"], name="tiny", rooms=(52, 3, 2), order=1)


def read_split(directory, split):
    import tensorflow_datasets as tfds

    return list(tfds.builder_from_directory(directory).as_data_source(split))


def to_room(example):
    return rgi.Room(*(example[name] for name in rgi.Room._fields))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    def reject_connection(*arguments):
        raise AssertionError("the builder opened a network connection")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("data_builders.builder.SHARD_ROOMS", 26)
        # Emulates a large data set, which TFDS's shuffler would spill to disk through TensorFlow.
        patch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 0)
        patch.setattr(socket.socket, "connect", reject_connection)
        patch.setattr(socket, "getaddrinfo", reject_connection)
        return data_builders.prepare(TINY, tmp_path_factory.mktemp("data"))


def test_the_paper_config_has_the_papers_size():
    config = data_builders.CONFIGS["paper"]
    assert config.rooms == (50_000, 5_000, 5_000)
    assert (config.fs, config.order, len(config.array)) == (48_000, 5, 13)


def test_tfds_uses_neither_the_network_nor_tensorflow(directory):
    from tensorflow_datasets.core.utils import gcs_utils

    assert gcs_utils._is_gcs_disabled
    assert "tensorflow" not in sys.modules


def test_arrival_times_equal_distance_over_c(directory):
    checked = 0
    for example in read_split(directory, "train"):
        room, rirs = (
            to_room(example),
            signal.resample_poly(example["rirs"].astype(float), 16, 1, axis=1),
        )
        points = np.vstack([room.microphone, compute_first_order_images(room)])
        for x, rir in zip(TINY.array, rirs, strict=True):
            times = np.linalg.norm(points - [x, 0, 0], axis=1) / 343 * TINY.fs
            is_isolated = np.sort(np.abs(times - times[:, None]), axis=1)[:, 1] > 30
            for time in times[is_isolated & (rir[np.round(16 * times).astype(int)] != 0)]:
                start = round(16 * time) - 48
                assert (start + rir[start : start + 96].argmax()) / 16 == pytest.approx(
                    time, abs=0.1
                )
                checked += 1
    assert checked > 1000


def test_splits_are_disjoint_and_rooms_follow_from_split_and_index(directory):
    splits = {split: read_split(directory, split) for split in ("train", "validation", "test")}
    assert tuple(map(len, splits.values())) == TINY.rooms
    rooms = {example["distances"].tobytes() for split in splits.values() for example in split}
    assert len(rooms) == sum(TINY.rooms)
    longer = generation.generate_examples(replace(TINY, rooms=(1, 7, 1)), "validation")
    for stored, again in zip(splits["validation"], longer, strict=False):
        for name, values in again.items():
            np.testing.assert_array_equal(stored[name], values)


def test_worker_processes_give_the_same_examples(directory, monkeypatch):
    monkeypatch.setattr(generation, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(generation, "CHUNKS_PER_WORKER", 1)
    parallel = [example["rirs"] for example in generation.generate_examples(TINY, "train")]
    np.testing.assert_array_equal(
        parallel, [example["rirs"] for example in read_split(directory, "train")]
    )


def test_metadata_records_the_simulator_and_its_settings(directory, unchecked):
    import pyroomacoustics
    import tensorflow_datasets as tfds

    metadata = tfds.builder_from_directory(directory).info.metadata
    assert metadata["simulator"]["version"] == pyroomacoustics.__version__
    assert (metadata["format_version"], metadata["fs"], metadata["order"]) == (1, 48_000, 1)
    assert metadata["prior"] == json.loads(json.dumps(asdict(TINY.prior)))
    np.testing.assert_allclose(np.diff(metadata["array"]), 0.06)


def test_built_data_set_is_reused_unless_its_config_changed(directory, monkeypatch):
    monkeypatch.delattr(generation, "draw_chunk")
    assert data_builders.prepare(TINY, directory.parents[2]) == directory
    with pytest.raises(rgi.InputError, match="another seed"):
        data_builders.prepare(replace(TINY, seed=1), directory.parents[2])


KILLED_BUILD = """
import dataclasses, os, signal, sys
import numpy as np
import data_builders
from data_builders import builder

def generate_examples(config, split):
    if split == "test":
        os.kill(os.getpid(), signal.SIGKILL)
    shapes = dict(distances=6, tilts=4, microphone=3, absorption=6)
    labels = {name: np.zeros(size, "float32") for name, size in shapes.items()}
    yield dict(rirs=np.zeros((13, 2200), "float16"), **labels)

builder.generate_examples = generate_examples
data_builders.prepare(data_builders.DataConfig("tiny", (1, 1, 1), order=1), sys.argv[1])
"""


def test_killed_build_is_marked_incomplete_and_removed(tmp_path):
    checkout = Path(data_builders.__file__).parents[1]
    command = [sys.executable, "-c", KILLED_BUILD, tmp_path]
    assert subprocess.run(command, cwd=checkout, capture_output=True).returncode == -9
    (incomplete,) = (tmp_path / "rgi_rooms" / "tiny").glob("*/")
    assert incomplete.name.startswith("incomplete.")
    assert any(incomplete.iterdir())
    directory = data_builders.prepare(replace(TINY, rooms=(1, 1, 1)), tmp_path)
    assert not incomplete.exists()
    assert read_split(directory, "train")[0]["rirs"].any()


FULL_DISK = """
import resource, runpy
import data_builders
data_builders.CONFIGS["smoke"] = data_builders.DataConfig("smoke", (10, 1, 1))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
runpy.run_module("data_builders", run_name="__main__")
"""


def test_full_disk_gives_a_one_line_error(tmp_path):
    command = [sys.executable, "-c", FULL_DISK, "smoke", "--data-dir", tmp_path]
    settings = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    checkout = Path(data_builders.__file__).parents[1]
    process = subprocess.run(command, cwd=checkout, env=settings, capture_output=True, text=True)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert process.stderr.splitlines()[-1].startswith("error: cannot prepare the data set")
    assert not list(tmp_path.rglob("*.array_record*"))


def test_a_realistic_config_holds_the_same_rooms_through_the_effects(directory, tmp_path):
    config = replace(TINY, rooms=(1, 1, 2), effects=rgi.Effects(latency=(0.005, 0.005)))
    realistic = read_split(data_builders.prepare(config, tmp_path), "test")
    for real, ideal in zip(realistic, read_split(directory, "test"), strict=True):
        np.testing.assert_array_equal(real["tilts"], ideal["tilts"])
        onsets = [
            (np.abs(e["rirs"][0]) > 0.3 * np.abs(e["rirs"][0]).max()).argmax()
            for e in (real, ideal)
        ]
        assert onsets[0] - onsets[1] == pytest.approx(240, abs=3)


def test_invalid_name_or_directory_is_rejected(tmp_path):
    with pytest.raises(rgi.InputError, match="choose from paper"):
        data_builders.prepare("papers", tmp_path)
    with pytest.raises(rgi.InputError, match="name"):
        replace(TINY, name="../elsewhere")
    (tmp_path / "file").touch()
    with pytest.raises(rgi.InputError, match="cannot prepare"):
        data_builders.prepare(TINY, tmp_path / "file")
