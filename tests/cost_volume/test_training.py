"""The training mixture, its augmentation, and a short run of the real loop."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import rgi_jax as rgi
import train as train_script
from rgi_jax.geometry.scene import CUT, NOTCH, compute_tilts
from rgi_jax.network import NetworkConfig, load_network
from rgi_jax.network.cost_volume.loss import label_peaks
from rgi_jax.training import PRESETS, MixtureConfig, mixture, read_metrics, train
from rgi_jax.training.augmentation import augment_example
from rgi_jax.training.examples import sample_rooms

CONFIG = replace(
    PRESETS["cost-volume"],
    network=NetworkConfig(architecture="cost-volume", token_width=32, encoder_layers=1),
    mixture=MixtureConfig(
        rooms=4, validation_rooms=4, shard_size=4, chains=1, temperatures=(0.5,), fused_every=0
    ),
    steps=24,
    batch_size=2,
    warmup_steps=2,
    validate_every=12,
    log_every=4,
)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixture, "LINE_PERIOD", (True,))  # a spatial array would compile again
        yield tmp_path_factory.mktemp("data")


@pytest.mark.parametrize("is_line", [True, False])
def test_layouts_enclose_their_array_and_sources_and_cover_every_kind(is_line):
    _, layouts, _ = sample_rooms((0, 0), 500, is_line)
    scene = layouts.scene
    points = np.concatenate([scene.sources, layouts.elements], axis=1)
    heights = points @ scene.normals.swapaxes(1, 2) + scene.distances[:, None]
    assert heights[..., :6].min() > 0
    corners = heights[..., 6:].reshape(500, -1, 4, 2).max(axis=-1).min(axis=1)
    assert corners[scene.corner_types > 0].min() > 0
    assert {NOTCH, CUT} <= set(scene.corner_types.ravel())
    assert (scene.normals[:, 5, 2] > -0.99).any() and layouts.array_offsets.any()
    assert 0.4 < layouts.is_furnished.mean() < 0.8


def test_augmented_truth_still_explains_the_peaks(data_directory):
    batch, _ = next(mixture.open_mixture_source(CONFIG, data_directory).iterate_validation())
    example = jax.tree.map(lambda leaf: leaf[0], batch.examples)

    @jax.jit
    def count_explained(key):
        observations, _, targets = augment_example(key, example, example, 1)
        first = jax.tree.map(
            lambda leaf: leaf[0], (targets.scene.sources, observations, targets.reflectors)
        )
        types, _ = label_peaks(targets.scene, *first)
        return types[:, 0].sum(), targets.scene.sources[0, 0], compute_tilts(targets.scene)[4]

    counts, xs, floor_tilts = zip(
        *(count_explained(jax.random.key(seed)) for seed in range(12)), strict=True
    )
    assert min(counts) >= 6 and min(xs) < 0 < max(xs)
    np.testing.assert_allclose(np.stack(floor_tilts), 0, atol=1e-6)


def test_training_lowers_the_loss_and_caches_its_rooms(data_directory, tmp_path, monkeypatch):
    assert train(CONFIG, tmp_path, data_directory).step == CONFIG.steps
    records = read_metrics(tmp_path)
    losses = [record["train/loss"] for record in records if "train/loss" in record]
    assert losses[-1] < 0.9 * losses[0] and "validation/right" in records[-1]
    assert load_network(tmp_path).is_cost_volume
    assert train_script.parse_options(["--workdir", str(tmp_path)]).preset == "cost-volume"

    monkeypatch.setattr(mixture, "sample_rooms", None)
    source = mixture.open_mixture_source(CONFIG, data_directory)
    batches = source.iterate_training(0)
    resumed, _, second = next(source.iterate_training(1)), next(batches), next(batches)
    jax.tree.map(np.testing.assert_array_equal, resumed, second)


def test_a_damaged_shard_is_named(tmp_path, data_directory):
    mixture.open_mixture_source(CONFIG, data_directory)
    (cache,) = data_directory.iterdir()
    (tmp_path / cache.name).mkdir()
    (tmp_path / cache.name / "0.npz").write_bytes((cache / "0.npz").read_bytes()[:999])
    with pytest.raises(rgi.InputError, match=r"0\.npz is damaged"):
        mixture.open_mixture_source(CONFIG, tmp_path)


def test_the_source_and_the_architecture_must_match(tmp_path):
    with pytest.raises(rgi.InputError, match="network takes mixture, dataset"):
        train(replace(CONFIG, source="fresh"), tmp_path)


@pytest.mark.parametrize(
    ("options", "preset"),
    [
        ([], "cost-volume"),
        (["--initial", "cost-volume"], "cost-volume"),
        (["--initial", "shipped"], "compact"),
        (["--fresh.wide", "0"], "compact"),
        (["--dataset", "mine"], "cost-volume"),
        (["--source", "dataset", "--dataset", "small"], "compact"),
    ],
)
def test_the_default_preset_follows_the_options(tmp_path, options, preset):
    assert train_script.parse_options(["--workdir", str(tmp_path), *options]).preset == preset
