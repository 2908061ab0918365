"""The HTML report, and `rgi report`."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from pathlib import Path

import pytest

import rgi_jax as rgi
from rgi_jax.acoustics import analyze_room
from rgi_jax.io.writers.provenance import check_replaceable
from rgi_jax.results.types import NextStep
from tests.results import make_partial_result
from tests.reverberant import FS, simulate_shoebox

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
VERSION_2 = Path(__file__).parent / "files" / "released" / "result-2.json"
MARKUP = '</script><b id="injected">{{ 7 * 7 }} & é.wav'
# Operates the page as a user would, and appends what it observes.
PROBE = """<script>
const getPaths = () => [...view.querySelectorAll(".reflection")].map((path) => path.outerHTML);
const states = [getPaths()];
view.dispatchEvent(new PointerEvent("pointerdown", {clientX: 100, clientY: 100}));
window.dispatchEvent(new PointerEvent("pointermove", {clientX: 160, clientY: 120}));
window.dispatchEvent(new PointerEvent("pointerup"));
states.push(getPaths());
view.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowLeft"}));
states.push(getPaths());
positionSelect.selectedIndex = 1;
positionSelect.dispatchEvent(new Event("change"));
states.push(getPaths());
addEventListener("load", () => {
  document.body.appendChild(document.createElement("output")).textContent = JSON.stringify({
    states,
    source: document.getElementById("source").textContent,
    isInjected: document.getElementById("injected") !== null,
    imageWidths: [...document.images].map((image) => image.naturalWidth),
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  });
});
</script>"""


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    result, rirs, _ = simulate_shoebox(0, max_order=20)
    result = replace(
        result,
        microphones=(result.microphone, (0.0, 1.0, 0.0)),
        latencies=result.latencies * 2,
        notes=(MARKUP,),
        next_step=NextStep("Measure the floor.", "--floor"),
    )
    path = tmp_path_factory.mktemp("report") / "room.html"
    rgi.export(analyze_room(result, [rirs], FS), path, title=MARKUP)
    return path


def test_the_report_has_every_section_and_no_external_resource(report_path):
    page = report_path.read_text("utf-8")
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Walls", "Floor plan and section", "Reflection paths", "Early reflections at position 1",
        "Early reflections at position 2", "Reverberation", "Absorption coefficients", "Room modes",
    ]  # fmt: skip
    assert "6 of 6 surfaces are reliable" in page and "Measure the floor." in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert MARKUP not in page and unescape(page).count(MARKUP) == 3
    check_replaceable([report_path], "export")


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_the_report_renders_and_rotates_in_a_browser(report_path, tmp_path):
    (path := tmp_path / "probe.html").write_bytes(report_path.read_bytes() + PROBE.encode())
    command = [
        CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}",
        "--window-size=500,900", "--dump-dom", path.as_uri(),
    ]  # fmt: skip
    output = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    observed = json.loads(unescape(re.search("<output>(.*)</output>", output.stdout)[1]))
    assert observed["source"] == MARKUP and not observed["isInjected"]
    assert [len(paths) for paths in observed["states"]] == [6] * 4
    assert len({tuple(paths) for paths in observed["states"]}) == 4
    assert len(observed["imageWidths"]) == 2 and min(observed["imageWidths"]) > 0
    assert observed["overflow"] == 0


def test_report_exports_a_result_of_an_earlier_release(run_rgi):
    assert run_rgi("report", VERSION_2, "--out", "a.html", "--out", "a.json").status == 0
    assert rgi.load_result("a.json") == rgi.load_result(VERSION_2)
    page = Path("a.html").read_text("utf-8")
    assert "Uncertain: floor, ceiling." in page and "Early reflections at position 2" in page
    assert "1.00 or 1.60" in run_rgi("report", VERSION_2).out


def test_report_names_undetected_walls_and_overwrites_no_user_file(run_rgi):
    rgi.export(make_partial_result(), "room.json")
    Path("mine.html").write_text("mine")
    for output, message in [
        ("room.json", "is an input"),
        ("mine.html", "exists"),
        ("a.doc", ".html"),
    ]:
        status, _, error = run_rgi("report", "room.json", "--out", "room.html", "--out", output)
        assert status == 1 and message in error and not Path("room.html").exists()
    assert run_rgi("report", "room.json", "--out", "room.html").status == 0
    assert "Given: back. Uncertain: right. Not detected: front." in Path("room.html").read_text(
        "utf-8"
    )
