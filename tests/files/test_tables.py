"""A table of responses gives the same samples in any CSV dialect."""

import numpy as np
import pandas as pd
import pytest

import rgi_jax as rgi
from tests.files import writers

FS = 44_100
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (5, 1200)).astype(np.float32)
NOISE[:, :3] = 0

DIALECTS = {
    "plain": lambda table: table.to_csv(index=False),
    "no header": lambda table: table.to_csv(index=False, header=False),
    "numbered": lambda table: pd.DataFrame(table.to_numpy()).to_csv(),
    "timed": lambda table: table.to_csv(),
    "semicolons": lambda table: table.to_csv(sep=";", decimal=","),
    "tabs": lambda table: table.to_csv(sep="\t", decimal=","),
    "spaces": lambda table: table.to_string(index=False, float_format="%.7f"),
    "quoted commas": lambda table: table.to_csv(decimal=","),
    "byte-order mark": lambda table: "\ufeff" + table.to_csv(header=False, lineterminator="\r\n"),
    "title": lambda table: f"Küche, take 2,,,\n2024,,,\n,,,\n{table.to_csv()}\nEnd of data\n",
    "blank rows": lambda table: table.to_csv(sep=";").replace("\n", "\n;;;;;\n\n"),
    "trailing separators": lambda table: table.to_csv().replace("\n", ",,\n"),
    "columns moved": lambda table: table.iloc[:, ::-1].to_csv(),
    "headed by positions": lambda table: table.set_axis(np.arange(5) / 10, axis=1).to_csv(
        index=False
    ),
    "a row for each": lambda table: pd.DataFrame(table.to_numpy().T).to_csv(),
}


@pytest.mark.parametrize("samples", [200, 1200])
@pytest.mark.parametrize("save", DIALECTS.values(), ids=DIALECTS)
def test_every_dialect_gives_same_samples(save, samples, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(
        save(writers.build_table(NOISE[:, :samples], FS)).encode()
    )
    measurement = rgi.read_measurement(path, fs=FS)
    np.testing.assert_allclose(measurement.rirs, NOISE[:, :samples], atol=1e-7)


@pytest.mark.parametrize("unit", [1, 1e-3])
def test_time_column_gives_rate_and_start_time(unit, tmp_path):
    writers.build_table(NOISE, FS, unit).iloc[441:].to_csv(
        path := tmp_path / "a.csv", float_format="%.6f"
    )
    measurement = rgi.read_measurement(path)
    assert (measurement.fs, measurement.start_time) == (FS, pytest.approx(0.01, abs=2e-6))
    with pytest.raises(rgi.InputError, match=r"--fs 48000 conflicts.*44100"):
        rgi.read_measurement(path, fs=48_000)


@pytest.mark.parametrize("title", ["Sample rate: 44.1 kHz", "fs,44100", "# sample_rate (Hz) 44100"])
def test_title_gives_rate(title, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        f"{title}\n{DIALECTS['plain'](writers.build_table(NOISE, FS))}"
    )
    assert rgi.read_measurement(path).fs == FS


def test_short_and_empty_columns_are_zero_padded(tmp_path):
    table = writers.build_table(NOISE, FS).copy()
    table.iloc[650:, 0] = table.iloc[:, 2] = np.nan
    table.to_csv(path := tmp_path / "a.csv", index=False)
    expected = np.nan_to_num(table.to_numpy().T)
    np.testing.assert_allclose(rgi.read_measurement(path, fs=FS).rirs, expected, atol=1e-7)


def test_missing_or_invalid_cell_is_reported(tmp_path):
    path, table = tmp_path / "a.csv", writers.build_table(NOISE, FS).astype(object)
    for invalid_table, message in (
        (table.drop(table.index[300]), "rows are missing"),
        (table.replace(NOISE[2, 640], "#VALUE!"), "line 642, column 4 is '#VALUE!'"),
        (table.replace(NOISE[2, 640], ""), "channel 2 has non-finite"),
        (table.reset_index(drop=True), "--fs"),
    ):
        invalid_table.to_csv(path)
        with pytest.raises(rgi.InputError, match=message):
            rgi.read_measurement(path)


@pytest.mark.parametrize(
    ("sample_count", "index", "cell"),
    [(200, 5, "NaN"), (200, 0, "nan"), (1200, 640, "NaN"), (1200, 640, ""), (1200, 1199, "inf")],
)
@pytest.mark.parametrize("fs", [None, FS])
def test_non_finite_time_is_reported(sample_count, index, cell, fs, tmp_path):
    table = writers.build_table(NOISE[:, :sample_count], FS).reset_index().astype(object)
    table.iloc[index, 0] = cell
    table.to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(rgi.InputError, match=f"time axis is empty or not finite.* sample {index},"):
        rgi.read_measurement(path, fs=fs)


def test_non_finite_time_variable_is_reported(tmp_path):
    times = np.arange(1200) / FS
    times[70] = np.nan
    np.savez(path := tmp_path / "a.npz", h=NOISE, t=times)
    with pytest.raises(rgi.InputError, match=r"time axis .* sample 70,"):
        rgi.read_measurement(path)


@pytest.mark.parametrize("sample_count", [200, 1200])
@pytest.mark.parametrize("separator", [",", "\t", " "])
@pytest.mark.parametrize("notation", ["({:.3f})", "{:.3f}-"])
def test_accounting_notation_is_reported(notation, sample_count, separator, tmp_path):
    values = NOISE[:, :sample_count].T.copy()
    values[:, 1] = -0.001  # a column that would otherwise pass for labels
    rows = ([notation.format(-x) if x < 0 else f"{x:.3f}" for x in row] for row in values)
    (path := tmp_path / "a.csv").write_text("\n".join(map(separator.join, rows)))
    with pytest.raises(rgi.InputError, match=r"line 1, column 2 is '\(?0.001[)-]'.* means -0.001"):
        rgi.read_measurement(path, fs=FS)
