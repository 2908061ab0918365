"""Scenes with exact, noise-free peaks, so that these tests compile no signal processing."""

import jax
import numpy as np

from rgi_jax.estimator.paths import ORDERS, predict_paths
from rgi_jax.geometry.scene import NOTCH, SLOT_DIRECTIONS, Scene, compute_wall_bases
from rgi_jax.signal.observation import Observation, Setup
from rgi_jax.signal.peaks import FEATURE_COUNT, PEAK_COUNT, Peaks

DISTANCES = np.array([0.6, 3.1, 4.7, 1.9, 0.9, 1.8], "f4")
SOURCE = np.array([0.4, 1.7, 0.3], "f4")
predict = jax.jit(predict_paths)


def make_box(yaw=0.0):
    rotation = np.array([yaw, 0, 0], "f4")
    normals = np.asarray(compute_wall_bases(rotation))[SLOT_DIRECTIONS, 0]
    corner_types, scale_error = np.zeros(4, "i4"), np.zeros((), "f4")
    return Scene(
        normals, DISTANCES[SLOT_DIRECTIONS], corner_types, rotation, scale_error, SOURCE[None]
    )


def make_l_shape():
    """A box whose front right corner is notched at x = 1.3 and y = 2.6."""
    scene = make_box()
    scene.distances[8:10], scene.corner_types[1] = (1.3, 2.6), NOTCH
    return scene


def make_setup(spreads=(0.22, 0, 0)):
    distance, is_spanned = np.linalg.norm(SOURCE), np.array(spreads) > 0
    cosines = SOURCE / distance * is_spanned
    values = np.eye(3), spreads, 13, 0.026, cosines, 1.5e-4, distance, 1 / distance, 0.02, 9, 27
    return Setup(*(np.asarray(value, "f4") for value in values), np.asarray(True))


def create_observation(scene):
    """Return the scene's visible paths, lowest order first, as the peaks of one position."""
    setup = make_setup()
    paths = jax.device_get(predict(scene, SOURCE, setup))
    visible = np.flatnonzero(paths.is_visible)
    visible = visible[np.argsort(ORDERS[visible], kind="stable")][: PEAK_COUNT - 1]
    delays, cosines = np.zeros(PEAK_COUNT, "f4"), np.zeros((PEAK_COUNT, 3), "f4")
    delays[1 : len(visible) + 1] = paths.delays[visible]
    cosines[1 : len(visible) + 1, 0] = paths.cosines[0, visible]
    stds, features = np.full(PEAK_COUNT, 3e-4, "f4"), np.zeros((PEAK_COUNT, FEATURE_COUNT), "f4")
    peaks = Peaks(delays, cosines, (delays > 0).astype("f4"), stds, delays > 0, features)
    return jax.tree.map(lambda leaf: leaf[None], Observation(peaks, setup))
