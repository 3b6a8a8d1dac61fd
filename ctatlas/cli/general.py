"""`ctatlas demo`, `info` and `register`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

import ctatlas
from ctatlas.cli.display import progress_bar
from ctatlas.cli.options import SCAN, add_command, add_output
from ctatlas.cli.summaries import print_atlas, print_validation
from ctatlas.model.settings import REGISTRATION_METHODS


def demo(arguments: Namespace) -> None:
    """Build both kinds of atlas from simulated scans, use them on another and write reports."""
    with progress_bar(quiet=arguments.quiet) as progress:
        organs, bones = ctatlas.run_demo(arguments.output, progress=progress)
    print_validation(organs, arguments.output)
    scores = (f"{name} {score.dice:.3f}" for name, score in bones.items())
    print(f"Dice of the bone meshes in the same phantom: {', '.join(scores)}")
    print(f"Report: {arguments.output / 'bones' / 'report.html'}")


def info(arguments: Namespace) -> None:
    """Describe an atlas file."""
    print_atlas(arguments.atlas)


def register(arguments: Namespace) -> None:
    """Register one scan to another."""
    with progress_bar(quiet=arguments.quiet) as progress:
        ctatlas.register_files(
            arguments.fixed, arguments.moving, arguments.output, arguments.method, progress
        )


def add_commands(group: Any) -> None:
    add_command(group, demo).add_argument("output", metavar="OUT", type=Path)
    add_command(group, info).add_argument("atlas", metavar="ATLAS")
    command = add_command(group, register)
    command.add_argument("fixed", metavar="FIXED", help=SCAN)
    command.add_argument("moving", metavar="MOVING", help=SCAN)
    add_output(command, "T.h5", "an ITK transform from fixed points to moving points")
    command.add_argument("--method", choices=REGISTRATION_METHODS, default=REGISTRATION_METHODS[0])
