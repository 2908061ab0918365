"""Plots and tables display a result's values and their uncertainty."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text

import rgi_jax as rgi
from rgi_jax import plot
from rgi_jax.cli.summary_figure import save_summary_figure
from tests.results import make_partial_result
from tests.shapes import (
    CAGE,
    PLANS,
    RING,
    add_ambiguities,
    make_shaped_result,
    make_shaped_room,
    with_wall,
)


@pytest.fixture
def result(example):
    changes = {"reliable": False, "distance_std": 0.01, "distance_interval": (4.1, 4.5)}
    return replace(with_wall(example.truth, "front", **changes), notes=("<b>A</b>",))


@pytest.fixture
def ax():
    return Figure().add_subplot()


def get_texts(ax):
    return {text.get_text() for text in ax.texts}


@pytest.mark.parametrize("draw", [plot.floor_plan, plot.section])
def test_an_uncertain_wall_is_dashed_and_shows_its_interval(draw, result, example, ax):
    assert draw(result, truth=example.truth.room, ax=ax) is ax
    lines = {line.get_gid(): line for line in ax.lines}
    assert (lines["front"].get_linestyle(), lines["back"].get_linestyle()) == ("--", "-")
    assert {"front at 4.20 m (4.10 to 4.50)", "back at 0.55 m"} <= {
        text.replace("\n", " ") for text in get_texts(ax)
    }
    for corner in lines["front"].get_xydata():
        assert np.linalg.norm(lines["truth"].get_xydata() - corner, axis=1).min() < 1e-9
    (band,) = (patch.get_xy() for patch in ax.patches if patch.get_gid() == "front interval")
    assert np.linalg.norm(band[0] - band[-2]) == pytest.approx(0.4, abs=0.001)


def test_the_plan_s_walls_lie_on_the_result_s_planes(result, ax):
    plot.floor_plan(result, ax=ax)
    walls = [line for line in ax.lines if line.get_gid()]
    assert len(walls) == 4
    for line in walls:
        wall = result.walls[line.get_gid()]
        np.testing.assert_allclose(line.get_xydata() @ wall.normal[:2], -wall.distance)


def test_the_map_keeps_thin_peaks_and_names_first_echoes(ax):
    values = np.zeros((2099, 181))
    values[701, 60] = 1
    echoes = [rgi.Echo(2, 80, 1, ()), rgi.Echo(5, 60, 1, ("right",)), rgi.Echo(6, 70, 0.1)]
    plot.radon_map(values, echoes=echoes, ax=ax)
    assert get_texts(ax) == {"direct", "right"}
    image, (*_, low, high) = ax.images[0].get_array(), ax.images[0].get_extent()
    row, column = np.argwhere(image == 1)[0]
    assert column == 60
    assert low + (high - low) * row / len(image) == pytest.approx(701 * 343 / 48_000, abs=0.04)


def test_responses_are_shown_around_the_direct_sound(example, ax):
    plot.responses(np.pad(example.measurement.rirs, ((0, 0), (48_000, 0))), 48_000, ax=ax)
    assert len(ax.lines) == 13
    assert 1000 < ax.get_xlim()[0] < 1007 < ax.get_xlim()[1] < 1060


def test_error_distributions_show_exact_zeros_too(ax):
    plot.error_distribution({"a": np.array([0, 1.0, 2.0]), "b": np.ones(4)}, ax=ax)
    assert ax.get_legend().get_texts()[0].get_text() == "a: median 1, mean 1"
    assert ax.lines[0].get_xdata().min() > 0


def test_without_axes_a_plot_opens_a_new_figure(result, example):
    ax = plot.room_3d(result, truth=example.truth)
    ax.figure.canvas.draw()
    assert {"front (uncertain)", "truth"} <= {
        text.get_text() for text in ax.get_legend().get_texts()
    }
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


def test_a_result_prints_as_a_table(result):
    rows = {line.split()[0]: line for line in str(result).splitlines() if line}
    assert rows["front"].split()[1:6] == ["4.20", "4.10", "to", "4.50", "+3.0"]
    assert rows["front"].endswith("GUESS") and rows["back"].endswith("reliable")
    assert "deep (guess), 2.67 m high;" in rows["room"]
    assert rows["Note:"] == "Note: <b>A</b>"


def test_jupyter_gets_a_table_and_a_plan(result):
    html = result._repr_html_()
    assert "<td>GUESS</td>" in html and "data:image/svg+xml" in html
    assert "&lt;b&gt;A&lt;/b&gt;" in html


def test_the_table_shows_every_status():
    table = str(make_partial_result())
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines() if line}
    assert rows["back"][0] == "0.50" and rows["back"][-1] == "given"
    assert rows["right"][:5] == ["3.00", "-", "2.70", "to", "3.40"] and "0.62" in rows["right"]
    assert rows["front"] == ["open", *["-"] * 5, "undetected"]
    assert rows["left"][:2] == ["2.000", "0.20"]
    assert "5.00 m wide (4.70 to 5.40), at least 4.10 m deep, 2.60 m high;" in table
    assert "at least 20.0 m2, volume unknown" in table
    assert table.endswith("\n\nNext step: Record at x 2.0 m, y 3.0 m.")


def test_an_undetected_wall_is_open_and_the_next_position_is_marked(ax):
    plot.floor_plan(make_partial_result(), ax=ax)
    lines = {line.get_gid(): line.get_xydata() for line in ax.lines}
    assert "front" not in lines and lines["next position"].tolist() == [[2.0, 3.0]]
    labels = get_texts(ax)
    assert {"front: open (undetected)", "back at 0.50 m (given)"} <= labels
    # Only the back wall has a length, since the left and right walls end at the open side.
    assert [text.get_text() for text in ax.texts].count("5.00 m") == 1
    assert not any("4.5" in label for label in labels)


def test_a_result_without_a_room_says_so_first():
    result = make_shaped_result("box")
    for name in set(result.walls) - {"floor"}:
        result = with_wall(result, name, reliable=False, status="undetected")
    assert str(result).startswith("No room was found") and " m high" not in str(result)
    assert "No room" not in str(make_partial_result())


def test_labels_of_coincident_points_do_not_overlap():
    result = make_shaped_result("box")
    result = replace(result, microphones=(result.microphone,) * 6, latencies=(0.0,) * 6)
    figure = plot.drawing(result)
    figure.draw_without_rendering()
    labels = [text for text in figure.axes[0].texts if text.get_text().isdigit()]
    boxes = [Text.get_window_extent(label) for label in labels]
    assert len(boxes) == 6 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_a_long_title_of_fused_files_keeps_their_names():
    paths = [f"/home/user/measurements/living-room/position-{index}.wav" for index in range(12)]
    titles = [
        plot.drawing(make_shaped_result("box"), title=", ".join(paths[:count])).get_suptitle()
        for count in (3, 12)
    ]
    assert titles[0] == "position-0.wav, position-1.wav, position-2.wav"
    assert titles[1].startswith(titles[0]) and titles[1].endswith("position-5.wav and 6 more")


def test_the_map_of_a_fused_result_names_its_position():
    result = replace(
        make_shaped_result("box"), microphones=((0.0, 1.0, 0.0),) * 3, latencies=(0.0,) * 3
    )
    assert "position 1 of 3" in plot.summary(result, np.ones((9, 9))).axes[0].get_title("left")


@pytest.mark.parametrize("shape", PLANS)
def test_every_shape_is_drawn_with_its_array_and_strongest_reflectors(shape, ax):
    result = add_ambiguities(make_shaped_result(shape, CAGE))
    plot.floor_plan(result, truth=make_shaped_room("L"), ax=ax)
    lines = {line.get_gid(): line.get_xydata() for line in ax.lines}
    np.testing.assert_allclose([lines[name][0] for name in result.outline], PLANS[shape])
    assert any(np.array_equal(line.get_xydata(), CAGE.elements[:, :2]) for line in ax.lines)
    assert {text for text in get_texts(ax) if text.startswith("R")} == {"R1", "R2", "R3"}
    view = plot.room_3d(result, ax=Figure().add_subplot(projection="3d"))
    assert len(view.collections) == len(result.walls) + 3


def test_the_section_follows_the_slope_and_shows_alternatives(ax):
    plot.section(add_ambiguities(make_shaped_result("attic")), ax=ax)
    lines = {line.get_gid(): line.get_xydata() for line in ax.lines}
    np.testing.assert_allclose(lines["ceiling"], [[3, 0.7], [-2, 2.2]])
    np.testing.assert_allclose(lines["floor rival"][:, 1], -1.6)
    assert "floor at 1.00 or 1.60 m (uncertain)" in get_texts(ax)


def test_a_far_reflector_does_not_shrink_the_plan(ax):
    plot.floor_plan(
        replace(make_shaped_result("box"), reflectors=(rgi.Reflector((0.0, 1.0, 0.0), 9.0),)), ax=ax
    )
    assert ax.dataLim.y0 > -2


def test_a_map_over_azimuth_positions_echoes_by_their_direction(ax):
    echoes = [rgi.Echo(5, 90, 1, ("back-2",), 0, (0, -0.8, 0.6)), rgi.Echo(2, 80, 1, ())]
    plot.radon_map(np.ones((2099, 360)), echoes=echoes, ax=ax)
    (label,) = ax.texts
    assert (label.get_text(), label.xy) == ("back-2", (270, 5))


def test_the_table_marks_certain_and_uncertain_extents():
    table = str(add_ambiguities(make_shaped_result("L")))
    assert "1.00 or 1.60" in table and "although floor and ceiling are not" in table
    assert "2.60 m high; 21.0 m2, 54.6 m3 (guess)" in table
    assert "0.30 m below the array" in table and "-0.30" not in table
    assert "reflector 3" in table and "reflector 4" not in table and "2 more" in table
    assert "21.0 m2 (guess)" in str(with_wall(make_shaped_result("L"), "right-2", reliable=False))
    assert "16.7 degrees toward the left, from 1.70 to 3.20 m" in str(make_shaped_result("attic"))


def test_the_command_s_picture_puts_a_ring_s_echo_on_its_peak(tmp_path, monkeypatch):
    result = make_shaped_result("L", RING)
    arrivals = np.linalg.norm(RING.elements - result.microphone, axis=1) / 343 * 48_000
    rirs = np.exp(-((np.arange(2000) - arrivals[:, None]) ** 2))
    distance = np.linalg.norm(result.microphone)
    direct = rgi.Echo(distance, 77.0, 1.0, (), 0, tuple(result.microphone / distance))
    figures = []
    monkeypatch.setattr(plot, "save", lambda figure, path: figures.append(figure))
    save_summary_figure(
        tmp_path, replace(result, echoes=(direct,)), rgi.Measurement(rirs, 48_000, RING), ""
    )
    ax = figures[0].axes[0]
    image, (first, last, low, high) = ax.images[0].get_array(), ax.images[0].get_extent()
    row, column = np.argwhere(image == 1).mean(axis=0) / image.shape
    assert first + (last - first) * column == pytest.approx(ax.texts[0].xy[0], abs=4)
    assert low + (high - low) * row == pytest.approx(ax.texts[0].xy[1], abs=0.04)
