"""The options of train.py: help and validation."""

import errno
import re
from pathlib import Path

import pytest

import train


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 0", "steps must be at least 1"),
        ("--fresh.pool 0", "pool must be at least 1"),
        ("--fresh.prior.back 2 1", "back"),
    ],
)
def test_invalid_value_gives_a_one_line_error(options, message, tmp_path, capsys):
    assert train.main(["--workdir", str(tmp_path / "run"), *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("options", ["--steps many", "--stesp 3"])
def test_a_malformed_command_line_keeps_its_usage_message(options, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        train.main(["--workdir", str(tmp_path), *options.split()])
    assert options.split()[0] in capsys.readouterr().err


def test_file_as_workdir_is_rejected_and_preserved(tmp_path, capsys):
    (recording := tmp_path / "room.wav").write_bytes(b"samples")
    assert train.main(["--workdir", str(recording)]) == 1
    assert "is a file" in capsys.readouterr().err
    assert recording.read_bytes() == b"samples"


def test_workdir_that_cannot_rename_directories_is_rejected(tmp_path, capsys, monkeypatch):
    def reject_rename(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(Path, "rename", reject_rename)
    assert train.main(["--workdir", str(tmp_path)]) == 1
    assert "cannot rename a directory" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_help_lists_the_common_options_and_help_all_lists_every_option(capsys):
    def get_help(flag):
        with pytest.raises(SystemExit, match="0"):
            train.main(["--preset", "smoke", flag])
        return capsys.readouterr().out

    short_help, full_help = get_help("--help"), get_help("--help-all")
    options = re.findall(r"^  (--\S+)", short_help, re.M)
    assert len(options) == 12 and all(f"{option} " in full_help for option in options)
    assert re.search(r"--steps N .*default: 200\)", short_help)
    assert len(short_help.splitlines()) < 25 and "--network.gru-width" in full_help
