"""The further measurement that is expected to make the most walls reliable."""

import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import WALL_NAMES
from rgi_jax.results.types import EXTENT_WALLS, NextStep, RoomEstimate, as_point

POSITION_GAIN = 0.45  # of the detected, uncertain walls that a further position makes reliable
WALL_CLEARANCE, ARRAY_CLEARANCE = 0.6, 1.0  # metres from a suggested position
MAX_USEFUL_SEPARATION = 1.5  # metres between positions, beyond which their echoes are independent
MICROPHONE_HEIGHTS = (0.9, 1.5)  # metres above the floor, which a stand reaches


def choose_next_step(result: RoomEstimate, has_azimuth: bool) -> NextStep | None:
    """Return the length to measure or the position to record, or None if all walls are known."""
    unknown = [name for name, wall in result.walls.items() if not wall.is_known]
    if not unknown:
        return None
    gains = {name: _estimate_length_gain(result, name) for name in unknown if name in WALL_NAMES}
    name = max(gains, key=gains.__getitem__, default="")
    audible = [name for name in unknown if not result.walls[name].is_open]
    position_gain = POSITION_GAIN * len(audible) / np.sqrt(len(result.microphones))
    position = _choose_position(result, audible or unknown, has_azimuth)
    if position is not None and position_gain >= gains.get(name, 0):
        x, y, z = position
        text = (
            f"Record again with the microphone at x = {x:.1f} m, y = {y:.1f} m, "
            f"{z + result.walls['floor'].distance:.1f} m above the floor, and --fuse the files."
        )
        return NextStep(text, "--fuse", as_point(position))
    if not name:
        return None
    surface = name if name in ("floor", "ceiling") else f"{name} wall"
    return NextStep(
        f"Measure from the array's centre to the {surface}, and pass it as --{name}.", f"--{name}"
    )


def _estimate_length_gain(result: RoomEstimate, name: str) -> float:
    """Return the expected number of walls that measuring one wall's distance settles."""
    extent, pair = next(item for item in EXTENT_WALLS.items() if name in item[1])
    wall, opposite = result.walls[name], result.walls[pair[1 - pair.index(name)]]
    is_coupled = extent in result.certain or bool(wall.rivals and opposite.rivals)
    return 1 - (wall.probability or 0) / 2 + (is_coupled and not opposite.is_known)


def _choose_position(
    result: RoomEstimate, names: list[str], has_azimuth: bool
) -> Float[np.ndarray, "3"] | None:
    """Return the free position with the shortest echoes off these walls, away from earlier ones."""
    polygon, microphones = result.room.polygon, np.array(result.microphones)
    axes = np.linspace(polygon.corners.min(axis=0), polygon.corners.max(axis=0), 25).T
    heights = np.array(MICROPHONE_HEIGHTS) - result.walls["floor"].distance
    points = np.stack(np.meshgrid(*axes, heights), axis=-1).reshape(-1, 3)
    ranges = np.linalg.norm(points, axis=1)
    is_free = (np.asarray(polygon.compute_clearances(points)) > WALL_CLEARANCE).all(axis=1) & (
        ranges > ARRAY_CLEARANCE
    )
    for fraction in (0.25, 0.5, 0.75):  # the direct path must stay inside
        is_free &= (np.asarray(polygon.compute_clearances(fraction * points)) > 0).all(axis=1)
    if not has_azimuth:
        along = np.linalg.svd(
            result.element_positions[:, :2] - result.element_positions[:, :2].mean(axis=0)
        )[2][0]
        across = np.array([-along[1], along[0]])
        is_free &= points[:, :2] @ across * np.sign(microphones[0, :2] @ across) > ranges / 2
    if not is_free.any():
        return None
    normals, distances = result.planes(tuple(names))
    lengths = np.sqrt(
        ranges[:, None] ** 2 + 4 * np.abs(distances * (distances + points @ normals.T))
    )
    separations = np.linalg.norm((points[:, None] - microphones) * [1, 1, 2], axis=-1).min(axis=1)
    scores = is_free * (1 / lengths).sum(axis=1) * np.minimum(separations, MAX_USEFUL_SEPARATION)
    return points[scores.argmax()].round(2)
