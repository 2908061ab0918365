"""The `rgi` command. Its modules import the library lazily, so that `--help` is fast."""

from collections.abc import Sequence

from rgi_jax._runtime.interrupts import SIGINT_STATUS, propagate_interrupts

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `rgi` with `arguments` (default: `sys.argv[1:]`) and return the exit status."""
    try:
        with propagate_interrupts():
            from rgi_jax.cli import app  # imported here, so that Ctrl-C during import is handled

            return app.main(arguments)
    except KeyboardInterrupt:
        return SIGINT_STATUS
