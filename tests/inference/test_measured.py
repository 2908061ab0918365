"""Public recordings in the directory that RGI_MEASURED names; see docs/accuracy.md."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import rgi_jax as rgi
from benchmarks import measured
from tests.rooms import compute_wall_errors, get_reliable_mask

DATA_DIRECTORY = Path(os.environ.get("RGI_MEASURED", "measured")).resolve()
pytestmark = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="the recordings are not here")


def load_dataset(name):
    """Return a dataset's responses, their sample rate, and its ground-truth planes."""
    (room,) = json.loads((DATA_DIRECTORY / name / "truth.json").read_text())["rooms"].values()
    measurements = [rgi.read_measurement(DATA_DIRECTORY / name / file) for file in room["files"]]
    return [measurement.rirs for measurement in measurements], measurements[0].fs, room["planes"]


def is_on_plane(estimate, normal, distance, tolerance):
    degrees = np.degrees(np.arccos(np.clip(np.dot(estimate.normal, normal), -1, 1)))
    return abs(estimate.distance - distance) <= tolerance[0] and degrees <= tolerance[1]


def score_planes(result, planes):
    """Assert calibration; return whether each audible plane is matched, and reliably so."""
    walls = result.walls.values()
    same = np.array(
        [
            [is_on_plane(w, p["normal"], p["distance"], p["tolerance"]) for w in walls]
            for p in planes
        ]
    )
    assert same.any(axis=0)[get_reliable_mask(result)].all(), str(result)
    same = same[[plane["audible"] for plane in planes]]
    return same.any(axis=1), (same & get_reliable_mask(result)).any(axis=1)


LIVING_ROOM_X = np.array([0, 0.32, 0.64, 0.8, 0.88, 0.92, 0.96, 1.0, 1.04, 1.12, 1.28, 1.6, 1.92])


def fuse_living_room(disturb=lambda rirs, x: (rirs, x)):
    rirs, fs, planes = load_dataset("dirha-living-room")
    rirs, x = disturb(np.array(rirs), LIVING_ROOM_X)
    return rgi.fuse(rirs, fs, rgi.LinearArray(x), bounds=rgi.WallBounds(floor=(1.95, 2.2))), planes


def test_a_living_room():
    is_matched, is_reliable = score_planes(*fuse_living_room())
    assert is_matched.all() and is_reliable.mean() >= 0.75


@pytest.mark.parametrize(
    "disturb",
    [
        lambda rirs, x: (rirs, x + 0.002 * np.eye(13)[2]),
        lambda rirs, x: (rirs[..., :-1440], x),
        lambda rirs, x: (np.delete(rirs, 5, axis=1), np.delete(x, 5)),
    ],
    ids=["one element 2 mm off", "30 ms cut", "one channel dropped"],
)
def test_a_living_room_is_stable(disturb):
    (before, _), (after, planes) = fuse_living_room(), fuse_living_room(disturb)
    assert (compute_wall_errors(before, after.room)[0][get_reliable_mask(before)] < 0.05).all()
    score_planes(after, planes)


def test_small_3d_array():
    rirs, fs, planes = load_dataset("r3vival")
    array, measured_distances = (
        rgi.read_elements(DATA_DIRECTORY / "r3vival/elements.csv"),
        [3, 2, 1.5, 2] * 2,
    )
    is_matched, is_reliable = score_planes(
        rgi.fuse(rirs, fs, array, microphone_distance=measured_distances), planes
    )
    assert is_matched.sum() >= 5 and is_reliable.sum() >= 3


HEIGHT_OFFSET_XFAIL = pytest.mark.xfail(
    strict=True, reason="the echoes put the loudspeaker 11 cm above or below the line"
)


@HEIGHT_OFFSET_XFAIL
def test_single_positions_in_furnished_office():
    office = DATA_DIRECTORY / "milan-office"
    positions = json.loads((office / "documented.json").read_text())["microphone"]
    measurements = [rgi.read_measurement(office / name, spacing=0.03) for name in positions]
    singles = [
        rgi.infer(measurement.rirs, measurement.fs, measurement.array, nearer="floor")
        for measurement in measurements
    ]
    estimate = np.array([result.microphone for result in singles])
    assert np.linalg.norm(estimate - list(positions.values()), axis=1).max() < 0.13
    assert sum(abs(result.walls["floor"].distance - 0.95) < 0.05 for result in singles) >= 4


@pytest.fixture(scope="module")
def office():
    measurements = [
        rgi.read_measurement(path) for path in sorted(DATA_DIRECTORY.glob("milan-office/*.wav"))
    ]
    array = rgi.LinearArray.uniform(32, 0.03)
    return rgi.fuse(
        [measurement.rirs for measurement in measurements],
        measurements[0].fs,
        array,
        nearer="floor",
    )


@HEIGHT_OFFSET_XFAIL
def test_furnished_office_has_reliable_floor_and_ceiling(office):
    assert office.walls["floor"].reliable and office.walls["ceiling"].reliable


def test_a_furnished_office_fused(office):
    for name, distance in (("floor", 0.95), ("ceiling", 2.38)):
        assert office.walls[name].distance == pytest.approx(distance, abs=0.08)
    planes = [*office.walls.values(), *office.reflectors[:8]]
    for angle, distance in ((np.radians(40), 0.91), (np.radians(130), 2.51)):
        normal = np.cos(angle), np.sin(angle), 0
        assert any(is_on_plane(plane, normal, distance, (0.1, 4)) for plane in planes)


def test_short_array_is_calibrated(unchecked):  # beartype takes StringIO for no TextIO
    directory = DATA_DIRECTORY / "dechorate"
    counts = measured.score_dataset(directory, measured.build_dechorate_truth(directory))
    assert (counts["Refused"], counts["Reliable but wrong"]) == (0, 0)


def test_trimmed_propagation_delay():
    measurements = rgi.read_measurement(DATA_DIRECTORY / "kth-balder/balder.wav", spacing=0.03)
    result = rgi.infer(measurements.rirs, measurements.fs, measurements.array)
    estimate = measured.to_line_coordinates(result.microphone)
    assert np.linalg.norm(np.subtract(estimate, measured.LONG_ARRAY_SOURCE)) < 0.25
    assert result.latency == pytest.approx(-0.0037, abs=0.0004)
