"""Rooms and results of every shape, constructed without the solver."""

from dataclasses import replace

import numpy as np

import rgi_jax as rgi

LINE = rgi.LinearArray.uniform(13, 0.06)
RING = rgi.SpatialArray(
    0.1 * np.array([[np.cos(a), np.sin(a), 0] for a in np.arange(8) * np.pi / 4])
)
CAGE = rgi.SpatialArray(0.15 * np.array(list(np.ndindex(2, 2, 2)), float))

BOX = [(-2, -0.5), (3, -0.5), (3, 4.5), (-2, 4.5)]
PLANS = {
    "box": BOX,
    "L": [(-2, -0.5), (3, -0.5), (3, 2.5), (1, 2.5), (1, 4.5), (-2, 4.5)],
    # Its array stands in the stem, behind the planes of the two walls beside it.
    "T": [(-1, -0.5), (1.5, -0.5), (1.5, 2), (3.5, 2), (3.5, 4.5), (-3, 4.5), (-3, 2), (-1, 2)],
    "cut": [(-2, -0.5), (3, -0.5), (3, 3.3), (1.8, 4.5), (-2, 4.5)],
    "attic": BOX,
}
AREAS = {"box": 25, "L": 21, "T": 22.5, "cut": 24.28, "attic": 25}
# The attic is 2.6 m high at the array, and so 2.45 m at the plan's centre.
VOLUMES = {name: 2.6 * area for name, area in AREAS.items()} | {"attic": 25 * 2.45}


def make_shaped_room(name):
    corners = np.array(PLANS[name], float)
    slope = np.array([-0.3 * (name == "attic"), 0])
    absorption = np.linspace(0.1, 0.5, len(corners) + 2)
    ceiling, microphone = np.array(1.6 / np.hypot(1, slope[0])), np.array([0.4, 1.7, -0.3])
    return rgi.PolygonRoom(corners, np.array(1.0), ceiling, slope, microphone, absorption)


def make_shaped_result(name, array=LINE):
    return rgi.Result.from_room(make_shaped_room(name), array)


def with_wall(result, name, **changes):
    return replace(result, walls=result.walls | {name: replace(result.walls[name], **changes)})


def add_ambiguities(result):
    """Return `result` with an ambiguous floor and ceiling, and five reflectors."""
    unreliable = {"reliable": False, "distance_std": 0.3}
    result = with_wall(result, "floor", rivals=(1.6,), **unreliable)
    result = with_wall(result, "ceiling", rivals=(1.0,), **unreliable)
    reflectors = (
        rgi.Reflector((0.0, 0.0, 1.0), 0.55, 21.0, (0.2, 0.9, -0.55)),
        rgi.Reflector((1.0, 0.0, 0.0), 0.8, 15.0, (-0.8, 0.7, -0.1)),
        rgi.Reflector((0.0, -1.0, 0.0), 3.2, 9.0),
        *(rgi.Reflector((0.6, 0.8, 0.0), distance, 5.0) for distance in (0.2, -0.1)),
    )
    return replace(result, reflectors=reflectors, certain=("height",))
