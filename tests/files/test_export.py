"""Export of meshes and drawings, and the rules for replacing files."""

import os
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import ezdxf
import numpy as np
import pytest
import trimesh
from PIL import Image

import rgi_jax as rgi
from rgi_jax.geometry import compute_clearance
from rgi_jax.io.suffixes import SUFFIXES
from rgi_jax.io.writers.atomic import check_outputs, write_atomically
from rgi_jax.io.writers.provenance import check_replaceable
from rgi_jax.io.writers.wav import write_wav
from tests.results import make_partial_result
from tests.shapes import CAGE, PLANS, RING, VOLUMES, add_ambiguities, make_shaped_result, with_wall


@pytest.mark.parametrize("suffix", [".obj", ".stl", ".gltf", ".GLB"])
@pytest.mark.parametrize("shape", PLANS)
def test_meshes_are_closed_and_lie_on_the_walls(shape, suffix, tmp_path):
    rgi.export(result := make_shaped_result(shape), path := tmp_path / f"room{suffix}")
    mesh = trimesh.load_mesh(path)
    assert list(tmp_path.iterdir()) == [path]
    assert mesh.is_volume  # closed, consistently wound and facing outward
    assert mesh.volume == pytest.approx(VOLUMES[shape])
    vertices = (
        mesh.vertices if suffix in (".obj", ".stl") else mesh.vertices[:, [0, 2, 1]] * [1, -1, 1]
    )
    assert len(vertices) == 2 * len(PLANS[shape])
    on_wall = np.abs(compute_clearance(vertices[:, None], result.room.walls)) < 1e-5
    assert on_wall.sum(axis=0).min() >= 4 and on_wall.sum(axis=1).min() >= 3


def test_a_dxf_plan_has_its_walls_in_metres_on_layers(tmp_path):
    result = add_ambiguities(with_wall(make_shaped_result("L", RING), "right-2", reliable=False))
    rgi.export(result, path := tmp_path / "room.dxf")
    document = ezdxf.readfile(path)
    layers = document.modelspace().groupby("layer")
    assert document.units == ezdxf.units.M and not document.audit().has_errors
    np.testing.assert_allclose(layers["FLOOR"][0].get_points("xy"), PLANS["L"])
    (uncertain,) = layers["WALLS-GUESSED"]
    assert (uncertain.dxf.start, uncertain.dxf.end) == ((1, 2.5), (1, 4.5))
    counts = [len(layers[name]) for name in ("WALLS", "ARRAY", "MICROPHONES", "REFLECTORS")]
    assert counts == [5, 8, 1, 2]
    assert [entity.get_measurement() for entity in layers["DIMENSIONS"]] == pytest.approx(
        [5, 3, 2, 2, 3, 5]
    )
    shown = [
        part.text
        for part in layers["DIMENSIONS"][0].virtual_entities()
        if part.dxftype() == "MTEXT"
    ]
    assert shown == ["5.00"]
    check_replaceable([path], "export")


@pytest.mark.parametrize("shape", ["L", "T", "attic"])
def test_pyroomacoustics_gets_any_shape_and_array(shape):
    result = make_shaped_result(shape, CAGE)
    room = result.to_pyroomacoustics(max_order=1)
    assert room.get_volume() == pytest.approx(VOLUMES[shape], rel=1e-4)
    np.testing.assert_allclose([source.position for source in room.sources], CAGE.elements)
    for wall in room.walls:
        np.testing.assert_allclose(-wall.normal, result.walls[wall.name].normal, atol=1e-5)
        assert wall.absorption[0] == pytest.approx(1 - result.walls[wall.name].reflectivity ** 2)


def test_plans_carry_their_dimensions(example, tmp_path):
    for suffix, start in [(".png", b"\x89PNG"), (".pdf", b"%PDF"), (".svg", b"<?xml")]:
        rgi.export(example.truth, path := tmp_path / f"room{suffix}")
        assert path.read_bytes().startswith(start)
    with Image.open(tmp_path / "room.png") as image:
        image.verify()  # checks the CRC of every chunk
    texts = {text.strip() for text in ElementTree.parse(path).getroot().itertext()}
    lengths = np.linalg.norm(np.diff(example.truth.room.corners, axis=0), axis=1)
    assert {f"{metres:.2f} m" for metres in [*lengths, example.truth.height]} <= texts


def test_the_room_s_echoes_line_up_in_pyroomacoustics(example):
    import pyroomacoustics as pra

    _, measurement, result = example
    room = result.to_pyroomacoustics(fs=48_000)
    room.compute_rir()
    delay = pra.constants.get("frac_delay_length") // 2
    for simulated, given_rir in zip(room.rir[0], measurement.rirs[:, :2000], strict=True):
        assert np.corrcoef(simulated[delay : delay + 2000], given_rir)[0, 1] > 0.85


def test_pyroomacoustics_gets_the_absorptions_and_the_speed_of_sound(example):
    room = replace(example.truth, speed_of_sound=350.0).to_pyroomacoustics()
    absorption = [wall.absorption[0] for wall in room.walls]
    np.testing.assert_allclose(absorption, [0.3, 0.2, 0.4, 0.3, 0.25, 0.5], rtol=1e-5)
    assert room.c == 350 and room.get_volume() > 0


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "room.json").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(rgi.InputError, match="No space left"):
        write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_replacing_a_private_file_keeps_it_private(tmp_path):
    (path := tmp_path / "room.json").touch(0o600)
    write_atomically(path, b"new")
    assert (path.stat().st_mode & 0o777, path.read_text()) == (0o600, "new")


def test_an_input_is_recognised_under_another_name(tmp_path):
    (source := tmp_path / "a.wav").touch()
    (tmp_path / "soft.json").symlink_to(source)
    (tmp_path / "hard.json").hardlink_to(source)
    for name in ("a.wav", "soft.json", "hard.json"):
        with pytest.raises(rgi.InputError, match="is an input"):
            check_outputs([tmp_path / name], [source])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_an_unmodified_export_is_replaceable(suffix, tmp_path):
    rgi.export(
        replace(make_shaped_result("box"), method="hybrid"), path := tmp_path / f"room{suffix}"
    )
    check_replaceable([path], "export")
    with pytest.raises(rgi.InputError, match="exists"):
        check_replaceable([path], "simulation")
    content = path.read_bytes()
    index = content.rindex(b"0.5") if suffix == ".json" else len(content) // 2
    flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
    for edited in (flipped, content + b"\n"):
        path.write_bytes(edited)
        with pytest.raises(rgi.InputError, match="checksum"):
            check_replaceable([path], "export")


def test_a_dxf_file_that_was_saved_by_an_editor_is_not_replaceable(tmp_path):
    rgi.export(make_shaped_result("box"), path := tmp_path / "room.dxf")
    document = ezdxf.readfile(path)
    document.modelspace().add_text("bookcase")
    document.save()
    with pytest.raises(rgi.InputError, match="exists"):
        check_replaceable([path], "export")


def test_a_wav_file_with_an_edited_sample_is_not_replaceable(tmp_path):
    write_wav(path := tmp_path / "room.wav", np.zeros((4, 50_000)), 48_000, "simulation")
    check_replaceable([path], "simulation")
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(rgi.InputError, match="exists"):
        check_replaceable([path], "simulation")


def test_a_truth_and_an_output_without_a_checksum_are_not_replaceable(tmp_path):
    rgi.export(make_shaped_result("box"), truth := tmp_path / "truth.json")
    for path in (truth, Path(__file__).parent / "released" / "result-2.json"):
        with pytest.raises(rgi.InputError, match="exists"):
            check_replaceable([path], "export")


def test_a_dxf_plan_has_no_line_for_an_undetected_wall(tmp_path):
    rgi.export(make_partial_result(), path := tmp_path / "room.dxf")
    layers = ezdxf.readfile(path).modelspace().groupby("layer")
    assert [len(layers[name]) for name in ("WALLS", "WALLS-GUESSED", "DIMENSIONS")] == [2, 1, 1]
    labels = {label.dxf.text for label in layers["LABELS"]}
    assert {"front (undetected)", "right (uncertain, 2.70 to 3.40)"} <= labels
