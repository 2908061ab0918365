"""`python -m rgi_jax` is the `rgi` command."""

import sys

from rgi_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
