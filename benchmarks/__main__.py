"""`python -m benchmarks [NAME ...]`: run some benchmarks, or all of them."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import benchmarks
from benchmarks.harness import describe_machine

NAMES = [
    module.name
    for module in pkgutil.iter_modules(benchmarks.__path__)
    if module.name != "harness" and not module.name.startswith("_")
]


def main() -> int:
    names = sys.argv[1:] or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        print(f"usage: python -m benchmarks [NAME ...], from: {', '.join(NAMES)}", file=sys.stderr)
        print("For one's own options: python -m benchmarks.NAME --help", file=sys.stderr)
        return 0 if unknown in (["-h"], ["--help"]) else 2
    print(describe_machine(), flush=True)
    # A process each, so that none inherits another's threads, caches or memory.
    failed = [
        name
        for name in names
        if subprocess.run(
            [sys.executable, "-c", f"from benchmarks.{name} import main; main()"],
            cwd=Path(__file__).parent.parent,
            check=False,
        ).returncode
    ]
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
