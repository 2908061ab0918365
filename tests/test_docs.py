"""The manual's examples run, and its links resolve.

Each page runs in a separate directory, from top to bottom: every `python` block, and every line of
an `sh` or `bash` block that starts with `rgi`. A command that cannot run here, because it needs
the reader's own files or takes minutes, goes in a `text` block; only the README may
name a file that is absent.
"""

import re
import shlex
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]*))?\)")
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def iter_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            if command.split()[:1] == ["rgi"]:
                yield shlex.split(command, comments=True)[1:]


def is_fast_command(arguments):
    if arguments[0] == "evaluate" and "--folder" not in arguments:
        return "--rooms" in arguments and int(arguments[arguments.index("--rooms") + 1]) <= 5
    return "--help" not in arguments


@parametrize_pages
def test_examples_run(page, run_rgi):
    names = {}
    for language, block in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language in ("sh", "bash"):
            for arguments in filter(is_fast_command, iter_commands(block)):
                status, _, err = run_rgi(*arguments)
                assert status == 0 or (page.name == "README.md" and "no such file" in err), (
                    f"rgi {shlex.join(arguments)}: {err}"
                )
    pyplot.close("all")


@parametrize_pages
def test_links_resolve(page):
    for name, anchor in LINK.findall(BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
