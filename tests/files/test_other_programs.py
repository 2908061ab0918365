"""Files written by third-party programs. They are not redistributed, so these skip if absent."""

import os
from pathlib import Path

import pytest

import rgi_jax as rgi

DIRECTORY = Path(os.environ.get("RGI_MEASURED", "measured")) / "formats"
pytestmark = pytest.mark.skipif(not DIRECTORY.is_dir(), reason="the measured files are absent")


@pytest.mark.parametrize(
    ("name", "variable", "shape", "fs", "start"),
    [
        ("polimi_32ch_pcm16.wav", None, (32, 48_000), 48_000, 0),
        ("zea_BalderRIR_v5_struct.mat", None, (100, 3623), 11_250, 0),
        ("dechorate_data_rooge_v5.mat", "rirs", (12, 19_556), 48_000, 0),
        ("rew_w_L.ir-text.txt", None, (1, 262_144), 96_000, -0.99521875),
        ("rew_w_L.wav-t0-at-256.wav", None, (1, 166_859), 96_000, 0),
    ],
)
def test_third_party_file_is_read(name, variable, shape, fs, start):
    measurement = rgi.read_measurement(DIRECTORY / name, variable=variable)
    assert (measurement.rirs.shape, measurement.fs, measurement.start_time) == (
        shape,
        fs,
        pytest.approx(start),
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dechorate_data_rooge_v5.mat", r"several matrices: D .*rirs \(19556 x 12\).*--variable"),
        ("matlab_v73_NOT_AN_RIR.mat", "holds no responses.*SDR"),
        ("UniS_Room_A_BRIR_16k.sofa", "binaural.*not a line array"),
        ("dechorate_SingleRoomSRIR_EMPTY.sofa", "responses are unfilled"),
    ],
)
def test_unusable_third_party_file_is_rejected(name, message):
    with pytest.raises(rgi.InputError, match=message):
        rgi.read_measurement(DIRECTORY / name)
