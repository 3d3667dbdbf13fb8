"""The command line: `python -m bnnjax check`."""

import argparse
import os
import sys
from typing import get_args

from bnnjax._check import _report
from bnnjax._dispatch._backends import Implementation


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bnnjax")
    check = parser.add_subparsers(required=True).add_parser(
        "check",
        help="compare every kernel that this device can run with NumPy",
        description="Compares kernels with NumPy, and exits with 1 if any differs or fails.",
    )
    options = check.add_mutually_exclusive_group()
    options.add_argument(
        "--implementation",
        choices=get_args(Implementation),
        help="check this back end alone; on a CPU, a Pallas one runs in the interpreter",
    )
    options.add_argument(
        "--tune",
        action="store_true",
        help='also time the GPU or TPU kernels beside "xla", and keep the fastest as the defaults',
    )
    given = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the trials need memory too
    return 0 if _report.check(given.implementation, given.tune) else 1


if __name__ == "__main__":
    sys.exit(main())
