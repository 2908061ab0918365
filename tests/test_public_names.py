"""The package's names load on first use, whatever was imported before."""

import subprocess
import sys


def test_every_public_name_loads_in_a_new_process():
    script = "import rgi_jax as rgi; rgi.sweep.Sweep; [getattr(rgi, name) for name in rgi.__all__]"
    subprocess.run([sys.executable, "-c", script], check=True)
