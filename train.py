"""Train the network. Run the same command again to resume. See docs/training.md."""

import signal

# Outside the training loop there is nothing to save, so Ctrl-C terminates the process. A Python
# handler would print a traceback during these imports, and would not run while JAX blocks.
if __name__ == "__main__" and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import argparse
import io
import sys
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import tyro

from data_builders import build_room_set, prepare
from rgi_jax._runtime.cache import enable_cache_repair
from rgi_jax._runtime.interrupts import SIGINT_STATUS, propagate_interrupts
from rgi_jax.cli.streams import suppress_stderr_errors
from rgi_jax.cli.terminal import print_error
from rgi_jax.errors import InputError
from rgi_jax.network import store
from rgi_jax.training import PRESETS, RoomSet, TrainConfig, train
from rgi_jax.training.checkpoints import read_latest_description
from rgi_jax.training.devices import join_hosts
from rgi_jax.training.loop import validate_workdir
from rgi_jax.training.memory import reuse_freed_memory

STOPPED_STATUS = 128 + signal.SIGTERM  # nonzero, so that a scheduler restarts the run
CRNN_OPTIONS = (
    "--source",
    "--fresh.",
    "--measured.",
    "--network.architecture",
    "--network.channels",
    "--network.gru-width",
    "--network.dense-width",
    "--network.peaks",
    "--network.bfloat16",
)
# The options that `--help` lists: each one's attribute of `Options`, metavar and description.
COMMON_OPTIONS = (
    ("workdir", "DIR", "Output directory for checkpoints, logs and weights"),
    ("preset", "NAME", f"One of {', '.join(PRESETS)}"),
    ("config.source", "NAME", "One of mixture, fresh, dataset, rendered, measured"),
    ("config.dataset", "NAME", "Train on this data set, built in or your own"),
    ("data_dir", "DIR", "Where data sets are stored or built"),
    ("config.measured.folder", "DIR", "Measurements with ground truth, for fine-tuning"),
    ("config.initial", "PATH", "Initial weights: a checkpoint, or a packaged name"),
    ("config.steps", "N", "Maximum number of optimiser steps"),
    ("config.batch_size", "N", "Rooms per step, over all devices"),
    ("config.learning_rate", "RATE", "Peak learning rate"),
    ("config.validate_every", "N", "Steps between validations and checkpoints"),
    ("config.seed", "N", "Seed of the weights and the data"),
)


@dataclass(frozen=True)
class Options:
    """Train the network. Run the same command again to resume.

    Attributes:
        workdir: The output directory for the checkpoints, the logs and the final weights.
        preset: cost-volume, compact, paper, pooled, smoke or finetune. It sets all defaults.
        data_dir: The directory of the data sets; a missing one is built there.
        coordinator: ADDRESS:PORT of host 0, to train on several hosts.
        hosts: The number of hosts.
        host: The index of this host, from 0.
    """

    workdir: Path
    config: Annotated[TrainConfig, tyro.conf.arg(name="")]
    preset: str = "cost-volume"
    data_dir: Path = Path("data")
    coordinator: str | None = None
    hosts: int = 1
    host: int = 0


def format_common_options(defaults: Options) -> str:
    """Return the text of `--help`: `COMMON_OPTIONS`, with their values in `defaults`."""
    lines = ["usage: train.py --workdir DIR [--preset NAME] [OPTIONS]", "", str(__doc__), ""]
    for attribute, metavar, description in COMMON_OPTIONS:
        option = f"--{attribute.removeprefix('config.').replace('_', '-')} {metavar}"
        value = attrgetter(attribute)(defaults)
        note = (
            "required"
            if value is tyro.MISSING
            else f"default: {'none' if value in (None, '') else value}"
        )
        lines.append(f"  {option:<23}{description} ({note})")
    lines += ["", "--help-all lists every option: the network, the simulated rooms, several hosts."]
    return "\n".join(lines)


def choose_default_preset(workdir: Path | None, initial: str | None, options: list[str]) -> str:
    """Return `cost-volume`, unless the options, the initial weights or the run are a CRNN's."""
    description = read_latest_description(workdir) if workdir else None
    if initial and not description:
        description = store.read_description(store.find_checkpoint(initial))
    if description:
        return (
            "cost-volume"
            if description["config"]["network"]["architecture"] == "cost-volume"
            else "compact"
        )
    has_crnn_option = any(option.replace("_", "-").startswith(CRNN_OPTIONS) for option in options)
    return "compact" if has_crnn_option else "cost-volume"


def parse_options(arguments: list[str] | None) -> Options:
    """Parse the command line, with the defaults of its `--preset`.

    Raises:
        InputError: If a config rejects a value.
        SystemExit: After help is printed, or if the command line is malformed.
    """
    preset_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    preset_parser.add_argument("--preset", choices=PRESETS)
    preset_parser.add_argument("--workdir", type=Path)
    preset_parser.add_argument("--initial")
    preset_parser.add_argument("--dataset")
    preset_parser.add_argument("-h", "--help", action="store_true")
    preset_parser.add_argument("--help-all", action="store_true")
    known, others = preset_parser.parse_known_args(arguments)
    preset = known.preset or choose_default_preset(known.workdir, known.initial, others)
    config = PRESETS[preset]
    if known.dataset and config.source in ("mixture", "fresh"):
        config = replace(config, source="dataset")
    defaults, usage_error = Options(tyro.MISSING, config, preset), io.StringIO()
    if known.help_all:
        arguments = ["--help"]
    elif known.help:
        print(format_common_options(defaults))
        raise SystemExit(0)
    try:
        with redirect_stderr(usage_error):
            return tyro.cli(Options, args=arguments, default=defaults)
    except SystemExit as exit_request:
        # tyro reports an exception from a config's validation as a usage error.
        cause = exit_request.__context__
        while cause and not isinstance(cause, InputError):
            cause = cause.__context__
        if cause:
            raise cause from None
        sys.stderr.write(usage_error.getvalue())
        raise


def prepare_dataset(options: Options) -> Path | RoomSet | None:
    """Return the `dataset` argument of `train`. One host builds it while the others wait."""
    if options.config.source == "dataset":
        with propagate_interrupts():  # a build has worker processes and temporary files to remove
            return prepare(options.config.dataset, options.data_dir)
    if options.config.source == "mixture":
        return options.data_dir
    return build_room_set(options.config.dataset) if options.config.source == "rendered" else None


def main(arguments: list[str] | None = None) -> int:
    """Train with the command line `arguments` and return the exit status."""
    try:
        options = parse_options(arguments)
        config, workdir = options.config, validate_workdir(options.workdir)
        if options.coordinator or options.hosts > 1:
            join_hosts(options.coordinator or "", options.hosts, options.host)
        progress = train(config, workdir, prepare_dataset(options))
        return 0 if progress.is_finished(config) else STOPPED_STATUS
    except InputError as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        return SIGINT_STATUS


if __name__ == "__main__":
    reuse_freed_memory()
    enable_cache_repair()
    suppress_stderr_errors()
    sys.exit(main())
