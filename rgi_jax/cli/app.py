"""Parse the command line, run one command, and report bad input in one line with status 1."""

import io
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import tyro

from rgi_jax._runtime.memory import reuse_freed_memory
from rgi_jax.cli.demo import Demo
from rgi_jax.cli.evaluate import Evaluate
from rgi_jax.cli.infer import Infer
from rgi_jax.cli.lists import split_lists
from rgi_jax.cli.report import Report
from rgi_jax.cli.simulate import Simulate
from rgi_jax.cli.sweep import SweepSteps
from rgi_jax.cli.terminal import print_error, suppress_broken_pipes
from rgi_jax.cli.workers import use_compilation_cache
from rgi_jax.errors import InputError

COMMANDS: dict[str, Any] = {
    "demo": Demo,
    "infer": Infer,
    "report": Report,
    "sweep": SweepSteps,
    "simulate": Simulate,
    "evaluate": Evaluate,
}
INTERRUPTED = 130  # the shell's status for Ctrl-C


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `rgi` with `arguments`, by default those of the process, and return the exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
        reuse_freed_memory()
        use_compilation_cache()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a file name may be in any script
    with suppress_broken_pipes():
        return _run_command(arguments)


def _run_command(arguments: Sequence[str]) -> int:
    if list(arguments) == ["--version"]:
        print(f"rgi {version('rgi-jax')}")
        return 0
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="rgi",
        description="Find a room's walls from the impulse responses of an array.",
        args=split_lists(arguments) or ["--help"],
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
    )
    try:
        return command.run()
    except InputError as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except MemoryError:
        print_error("there is not enough memory. Close other programs, or use smaller inputs.")
        return 1
    except OSError as error:
        print_error(error)
        return 1
