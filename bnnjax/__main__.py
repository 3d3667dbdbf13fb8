"""The command line: `python -m bnnjax check`."""

import argparse
import sys

from bnnjax._dispatch import _backends
from bnnjax.deploy import _check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bnnjax")
    check = parser.add_subparsers(required=True).add_parser(
        "check",
        help="compare every kernel that this device can run with NumPy",
        description="Compares kernels with NumPy, and exits with 1 if any differs or fails.",
    )
    check.add_argument(
        "--implementation",
        choices=_backends.BACKENDS,
        help="check this back end alone; on a CPU, a Pallas one runs in the interpreter",
    )
    return 0 if _check.check(parser.parse_args().implementation) else 1


if __name__ == "__main__":
    sys.exit(main())
