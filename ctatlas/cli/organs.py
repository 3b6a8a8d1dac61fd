"""`ctatlas organs ...`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

import ctatlas
from ctatlas.cli import options
from ctatlas.cli.display import progress_bar
from ctatlas.cli.summaries import print_atlas, print_measurements, print_outcomes, print_validation
from ctatlas.model.settings import OrganSettings


def build(arguments: Namespace) -> None:
    """Build an atlas from one or more labelled scans."""
    with progress_bar(quiet=arguments.quiet) as progress:
        ctatlas.build_files(
            arguments.cohorts,
            arguments.output,
            options.settings_from(arguments, OrganSettings),
            structures=arguments.structures,
            progress=progress,
        )
    print_atlas(arguments.output)


def segment(arguments: Namespace) -> int:
    """Label an atlas's structures in new scans."""
    with progress_bar(quiet=arguments.quiet) as progress:
        outcomes = ctatlas.segment_files(
            arguments.atlas,
            arguments.scans,
            arguments.output,
            ending=f".{arguments.format}",
            probabilities=arguments.probabilities,
            progress=progress,
        )
    return print_outcomes(outcomes, print_measurements)


def validate(arguments: Namespace) -> None:
    """Cross-validate on a labelled cohort and write a report."""
    with progress_bar(quiet=arguments.quiet) as progress:
        validation = ctatlas.validate_files(
            arguments.cohorts,
            arguments.output,
            options.settings_from(arguments, OrganSettings),
            structures=arguments.structures,
            folds=arguments.folds,
            atlas_size=arguments.atlas_size,
            progress=progress,
        )
    print_validation(validation, arguments.output)


def _add_cohorts(command: ArgumentParser) -> None:
    about = "a Decathlon, nnU-Net or TotalSegmentator folder, or a CSV table"
    command.add_argument("cohorts", metavar="COHORT", nargs="+", help=about)
    options.add_structures(command)
    options.add_settings(command, OrganSettings)


def add_commands(group: Any) -> None:
    command = options.add_command(group, build)
    options.add_output(command, "ATLAS", "the atlas file to write")
    _add_cohorts(command)

    command = options.add_command(group, segment)
    options.add_atlas_and_scans(command)
    options.add_output(
        command, "OUT", "a folder; for one scan also a .nii.gz, .seg.nrrd or .mha file"
    )
    command.add_argument(
        "--format",
        choices=("nii.gz", "seg.nrrd", "nrrd", "mha"),
        default="nii.gz",
        help="of the labels written into a folder (default: nii.gz)",
    )
    command.add_argument("--probabilities", action="store_true", help="also write probability maps")

    command = options.add_command(group, validate)
    options.add_output(command, "DIR", "the folder for the tables and the report")
    command.add_argument("--folds", metavar="N", type=int, default=4, help="(default: 4)")
    command.add_argument(
        "--atlas-size", metavar="N", type=int, help="build each fold's atlas from only N subjects"
    )
    _add_cohorts(command)
