"""Runs a command and turns its outcome into an exit status."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence

from ctatlas.cli.arguments import parser
from ctatlas.model.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    """0: a result. 1: a batch in which some scans failed. 2: input refused. 130: interrupted."""
    # A name that the terminal's encoding lacks must not end a finished job with an error.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    arguments = parser().parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except InputError as error:
        print(f"ctatlas: {error}", file=sys.stderr)
        return 2
    except PermissionError as error:
        print(f"ctatlas: {error.filename} may not be read. Check its permissions.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("ctatlas: interrupted.", file=sys.stderr)
        return 130


def run() -> None:
    """The console script."""
    # Importing numba makes so many objects that searching them for cycles, at the usual rate and
    # again on exit, takes a quarter of a registration's time.
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)
