"""Random arrays, each with its longest level axis along x."""

import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import SpatialArray

MAX_CHANNELS = 16
Elements = Float[np.ndarray, "_ 3"]


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a number whose logarithm is uniform between those of `low` and `high`."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_line(rng: np.random.Generator) -> Elements:
    """Return a line of 4 to 16 elements over 0.15 to 2.2 m; a third are the paper's."""
    if rng.random() < 0.33:
        return np.outer(0.06 * np.arange(-6, 7), [1, 0, 0])
    count = int(rng.integers(4, MAX_CHANNELS + 1)) if rng.random() < 0.6 else MAX_CHANNELS
    length = rng.uniform(0.45, 1.1) if rng.random() < 0.6 else sample_log_uniform(rng, 0.15, 2.2)
    x = np.linspace(-1, 1, count)
    spacing = rng.choice(["even", "nested", "random"], p=[0.55, 0.25, 0.2])
    if spacing == "nested":
        x = np.sign(x) * np.abs(x) ** rng.uniform(1.2, 2.2)
    elif spacing == "random":
        x = np.cumsum(rng.uniform(0.3, 1, count))
    return align_elements(np.outer(x * length / np.ptp(x), [1, 0, 0]))


def sample_spatial_array(rng: np.random.Generator) -> Elements:
    """Return a ring, a cage, a sphere, a panel, a two-row bar or a cloud of elements."""
    kinds = {"ring": 0.33, "cage": 0.24, "sphere": 0.2, "panel": 0.08, "bar": 0.05, "cloud": 0.1}
    kind = rng.choice(list(kinds), p=list(kinds.values()))
    count, radius = int(rng.integers(6, MAX_CHANNELS + 1)), sample_log_uniform(rng, 0.035, 0.3)

    def create_ring(count: int, radius: float, z: float) -> Elements:
        angles = 2 * np.pi * np.arange(count) / count + rng.uniform(0, np.pi)
        return np.column_stack([radius * np.cos(angles), radius * np.sin(angles), [z] * count])

    if kind == "ring":
        elements = create_ring(int(rng.integers(4, 13)), radius, 0)
    elif kind == "cage":
        radius, upper = rng.uniform(0.08, 0.3), count // int(rng.integers(2, 4))
        top = create_ring(upper, radius * rng.uniform(0.4, 1), radius * rng.uniform(0.5, 1.5))
        elements = np.vstack([create_ring(count - upper, radius, 0), top])
    elif kind == "sphere":
        count = int(rng.integers(4, MAX_CHANNELS + 1))
        z, angles = np.linspace(-1, 1, count) * (1 - 1 / count), 2.4 * np.arange(count)
        elements = radius * np.column_stack(
            [*np.sqrt(1 - z**2) * [np.cos(angles), np.sin(angles)], z]
        )
    else:
        sizes = {
            "panel": 1.5 * radius * np.roll([rng.uniform(0.4, 1), 0], rng.integers(2)),
            "bar": rng.uniform(0.01, 0.06, 2) * (rng.random(2) < 0.6) + [0, 0.005],
            "cloud": radius * rng.uniform(0.3, 1.5, 2),
        }[kind]
        length = rng.uniform(0.25, 0.55) if kind == "bar" else 1.5 * radius
        size = np.array([length, *sizes])
        if kind == "cloud" and rng.random() < 0.35:
            size = rng.uniform([0.6, 0.5, 0.1], [1.5, 1.3, 0.4])
        elements = rng.uniform(-size, size, (count, 3))
    return align_elements(elements)


def align_elements(elements: Elements) -> Elements:
    """Rotate elements about z until their longest level axis is x, and centre them."""
    level = elements[:, :2] - elements[:, :2].mean(axis=0)
    x, y = np.linalg.eigh(level.T @ level)[1][:, -1]
    rotation = np.array([[x, -y, 0], [y, x, 0], [0, 0, 1]])
    aligned = np.asarray(SpatialArray(elements @ (rotation if y else np.eye(3))).elements)
    return aligned.round(5)
