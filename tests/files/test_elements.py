"""Reading element positions from every supported format, and rejecting invalid ones."""

import json

import numpy as np
import pandas as pd
import pytest
import soundfile

import rgi_jax as rgi
from rgi_jax.cli.reading_options import ReadingOptions
from rgi_jax.cli.simulation_options import SimulationOptions

XYZ = np.array([[0.1, 0, 0], [0, 0.125, 0], [-0.1, 0, 0.05], [0, -0.1, 0], [0.02, 0.03, -0.04]])
FRAME = pd.DataFrame(XYZ, columns=list("xyz"))
CSV = FRAME.to_csv(index=False)
HEADERLESS_CSV = CSV.partition("\n")[2]
ACCOUNTING = "".join(f"({1 - x:.1f}),{y},{z}\n" for x, y, z in XYZ)
LABELLED = FRAME.set_axis([f"mic {n}" for n in range(5)])
POS = "".join(f'<pos Name="Point {x}" x="\t{x} " y="{z}" z="{-y}"/>\n' for x, y, z in XYZ)
ACOULAR_XML = f'<?xml version="1.0" encoding="utf-8"?>\n<MicArray name="a">\n{POS}</MicArray>'


def format_odas_config(positions, channel_numbers, input_count=None):
    mics = ",\n".join(
        f"  # mu = (9, 9, 9);\n  {{ mu = ( {x:+.3f}, {y:+.3f}, {z:+.3f} ); angle = (80, 90); }}"
        for x, y, z in positions
    )
    raw = f"raw: {{ fS = 48000; nChannels = {input_count}; }}\n" if input_count else ""
    return (
        f"{raw}mapping: {{ map: {tuple(channel_numbers)}; }}\n"
        f"general: {{\n speedofsound: {{ mu = 343.0; }};\n mics = (\n{mics}\n );\n}};\n"
    )


VARIANTS = {
    "csv": CSV,
    "no header": HEADERLESS_CSV,
    "spaces": "# x y z\n" + HEADERLESS_CSV.replace(",", "   "),
    "comma and space": CSV.replace(",", ", "),
    "tabs": LABELLED.to_csv(sep="\t", decimal=","),
    "spaces and decimal commas": CSV.replace(",", " ").replace(".", ","),
    "semicolons": CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "byte-order mark": "\ufeff" + HEADERLESS_CSV.replace("\n", "\r\n"),
    "title": "Ring 2, 10 cm, measured 2024-03-01,,\n,,\n" + CSV + "\nend of list\n",
    "blank rows": CSV.replace("\n", "\n,,\n\n"),
    "numbered": pd.DataFrame(XYZ).to_csv(),
    "labelled": LABELLED.to_csv(),
    "other order": FRAME[list("zxy")].assign(gain=1).to_csv(),
    "sorted otherwise": FRAME.sort_values("x").to_csv(index_label="Channel"),
    "millimetres": (1000 * FRAME).add_suffix(" (mm)").to_csv(index=False, sep=";"),
    "units in a row": "x,y,z\ncm,cm,cm\n" + (100 * FRAME).to_csv(index=False, header=False),
    "remarks": HEADERLESS_CSV.replace("\n", "  # mic 1\n"),
    "labels of two lines": FRAME.assign(name="mic\n1", notes="")[
        ["name", "notes", *"xyz"]
    ].to_csv(),
    "three rows": FRAME.T.to_csv(header=False),
    "json": json.dumps(XYZ.tolist()),
    "json records": FRAME.assign(name="mic").to_json(orient="records"),
    "json columns": json.dumps(FRAME.to_dict("list")),
    "json with a unit": json.dumps({"name": "a", "unit": "cm", "mics": (100 * XYZ).tolist()}),
    "acoular": ACOULAR_XML,
    "odas": format_odas_config(XYZ, range(1, 6)),
    "odas with a permuted map": format_odas_config(XYZ[[2, 0, 1, 4, 3]], [3, 1, 2, 5, 4]),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_every_format_gives_same_positions(text, tmp_path):
    (path := tmp_path / "elements").write_bytes(text.encode())
    np.testing.assert_allclose(rgi.read_elements(path).positions, XYZ, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((1000 * FRAME).to_csv(), "225 m across.*millimetres"),
        ((FRAME / 100).to_csv(), "0.00225 m across"),
        (FRAME[["x", "y"]].to_csv(), "no columns named z"),
        (FRAME[["x", "y"]].to_csv(header=False, index=False), r"shape \(5, 2\)"),
        (FRAME[:2].to_csv(), "there are 2 positions"),
        (CSV + "0.1,0,0\n", "channels 0 and 5 have the same position"),
        (CSV.replace("0.125", "O.125"), "line 3, column 2 is 'O.125'"),
        (CSV.replace("0.125", ""), "line 3, column 2 is empty"),
        (CSV.replace("-0.1,", "#REF!,", 1), "line 4, column 1 is '#REF!'"),
        (CSV.replace("0.125", "0,125"), "more numbers than the others"),
        (CSV.replace("-0.1,", "(0.1),"), r"line 4, column 1 is '\(0.1\)', in accounting notation"),
        (ACCOUNTING, r"line 1, column 1 is '\(0.9\)'.*-0.9"),
        (format_odas_config(XYZ, [1, 2, 3]), r"5 microphones, but is \[1, 2, 3\]"),
        (format_odas_config(XYZ, range(5)), "counted from 1"),
        (format_odas_config(XYZ, range(1, 6))[:-9], "syntax error"),
        ("general: { mics = ( { mu = (1, 2); } ); }", r"mu = \(x, y, z\)"),
        ('@include "other.cfg"\ngeneral: { mics = (); }', "@include is not followed"),
        (LABELLED.to_json(orient="index"), "one list of positions"),
        ("azimuth,elevation,radius\n" + HEADERLESS_CSV, "angles"),
        ("Please sign in.", "not a table of numbers"),
        ("[[0, 1, 2], [0, 1]]", "not rows of three"),
        ("// ring\n" + json.dumps({"mics": XYZ.tolist()}, indent=1), "not valid JSON.*line 1"),
        ("[[0, 1, 2]", "not valid JSON"),
        ("<MicArray></MicArray>", "no <pos"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a/>', "entities"),
    ],
)
def test_invalid_positions_are_rejected(text, message, tmp_path):
    (path := tmp_path / "elements.csv").write_text(text)
    with pytest.raises(rgi.InputError, match=f"elements.csv: .*{message}"):
        rgi.read_elements(path)


def test_elements_option_sets_measurement_array(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.eye(400, 5), 48_000)
    (elements_path := tmp_path / "elements.csv").write_text(CSV)
    for elements in (
        elements_path,
        str(elements_path),
        XYZ,
        XYZ.T,
        XYZ.tolist(),
        rgi.SpatialArray(XYZ),
    ):
        array = rgi.read_measurement(path, elements=elements).array
        assert isinstance(array, rgi.SpatialArray)
        np.testing.assert_array_equal(array.positions, XYZ)
    with pytest.raises(rgi.InputError, match="5 channels, but 4 positions"):
        rgi.read_measurement(path, elements=XYZ[:4])
    with pytest.raises(rgi.InputError, match="only one"):
        rgi.read_measurement(path, elements=XYZ, spacing=0.1)


@pytest.mark.parametrize("up", "xyz")
def test_up_axis_is_rotated_to_z_without_mirroring(up, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.eye(400, 5), 48_000)
    (elements_path := tmp_path / "elements.csv").write_text(CSV)
    positions = rgi.read_elements(elements_path, up=up).positions
    np.testing.assert_array_equal(positions[:, 2], FRAME[up])
    rotation = np.linalg.lstsq(XYZ, positions)[0]
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-12)
    assert np.linalg.det(rotation) == pytest.approx(1)
    for elements in (elements_path, XYZ, rgi.SpatialArray(XYZ)):
        array = rgi.read_measurement(path, elements=elements, up=up).array
        np.testing.assert_array_equal(array.positions, positions)
    for array in (
        ReadingOptions(elements=elements_path, up=up).read(str(path)).array,
        SimulationOptions(elements=elements_path, up=up).array(),
    ):
        np.testing.assert_array_equal(array.positions, positions)


def test_acoular_vertical_axis_is_noted_unless_given(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.eye(400, 5), 48_000)
    (elements_path := tmp_path / "panel.xml").write_text(ACOULAR_XML)
    (note,) = rgi.read_measurement(path, elements=elements_path).notes
    assert "panel.xml was read with y as the vertical axis" in note and "--up z" in note
    measurement = rgi.read_measurement(path, elements=elements_path, up="z")
    assert not measurement.notes
    np.testing.assert_array_equal(measurement.array.positions[:, 1], XYZ[:, 2])


def test_invalid_up_is_rejected(run_rgi, unchecked):
    status, _, err = run_rgi("infer", "a.wav", "--spacing", 0.06, "--up", "y")
    assert status == 1 and "--up y applies only" in err
    with pytest.raises(rgi.InputError, match="--up must be x, y or z, not 'w'"):
        rgi.read_measurement("a.wav", elements=XYZ, up="w")


@pytest.mark.parametrize(
    ("input_count", "channel_count", "skip_channels", "channels", "element_indices"),
    [
        (7, 7, [], [1, 2, 3, 4, 5], [0, 1, 2, 3, 4]),
        (None, 7, [], [1, 2, 3, 4, 5], [0, 1, 2, 3, 4]),
        (7, 7, [0, 6], [1, 2, 3, 4, 5], [0, 1, 2, 3, 4]),
        (7, 7, [0, 2], [1, 3, 4, 5], [0, 2, 3, 4]),
        (7, 5, [], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
        (7, 6, [5], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
    ],
)
def test_odas_map_selects_channels(
    input_count, channel_count, skip_channels, channels, element_indices, tmp_path
):
    soundfile.write(path := tmp_path / "a.wav", np.eye(400, channel_count), 48_000)
    config = format_odas_config(XYZ[::-1], [6, 5, 4, 3, 2], input_count)
    (config_path := tmp_path / "array.cfg").write_text(config)
    measurement = rgi.read_measurement(path, elements=config_path, skip_channels=skip_channels)
    assert measurement.rirs.argmax(axis=1).tolist() == channels
    np.testing.assert_array_equal(measurement.array.positions, XYZ[element_indices])
