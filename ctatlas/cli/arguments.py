"""The commands and their options."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import ctatlas
from ctatlas.cli import commands
from ctatlas.model.settings import REGISTRATION_METHODS, OrganSettings

_SCAN = "a NIfTI, NRRD or MetaImage file, or a DICOM folder"


def _command(group: Any, name: str, run: Callable[..., int | None]) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = group.add_parser(
        name, help=run.__doc__, description=run.__doc__
    )
    command.set_defaults(run=run)
    command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    return command


def _output(command: argparse.ArgumentParser, name: str, about: str) -> None:
    command.add_argument("-o", "--output", metavar=name, type=Path, required=True, help=about)


def _cohort_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "cohorts",
        metavar="COHORT",
        nargs="+",
        help="a Decathlon, nnU-Net or TotalSegmentator folder, or a CSV table",
    )
    command.add_argument(
        "--structures", metavar="NAME", nargs="+", default=(), help="names or label values to keep"
    )
    group = command.add_argument_group("method")
    for setting in fields(OrganSettings):
        group.add_argument(
            "--" + setting.name.replace("_", "-"),
            type=type(setting.default),
            default=setting.default,
            choices=setting.metadata.get("choices"),
            metavar=None if "choices" in setting.metadata else "N",
            help=f"{setting.metadata['about']} (default: {setting.default})",
        )


def _organ_commands(group: Any) -> None:
    build = _command(group, "build", commands.build)
    _output(build, "ATLAS", "the atlas file to write")
    _cohort_options(build)

    segment = _command(group, "segment", commands.segment)
    segment.add_argument("atlas", metavar="ATLAS")
    segment.add_argument("scans", metavar="SCAN", nargs="+", help=f"{_SCAN}, or a folder of them")
    _output(segment, "OUT", "a folder; or for one scan a .nii.gz, .seg.nrrd, .nrrd or .mha file")
    segment.add_argument(
        "--format",
        choices=("nii.gz", "seg.nrrd", "nrrd", "mha"),
        default="nii.gz",
        help="of the labels written into a folder (default: nii.gz)",
    )
    segment.add_argument("--probabilities", action="store_true", help="also write probability maps")

    validate = _command(group, "validate", commands.validate)
    _output(validate, "DIR", "the folder for the tables and the report")
    validate.add_argument("--folds", metavar="N", type=int, default=4, help="(default: 4)")
    validate.add_argument(
        "--atlas-size", metavar="N", type=int, help="build each fold's atlas from only N subjects"
    )
    _cohort_options(validate)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="ctatlas",
        description="Atlases from your own CT scans. For research; not a medical device.",
    )
    top.add_argument("--version", action="version", version=ctatlas.__version__)
    group = top.add_subparsers(required=True, metavar="COMMAND")

    _command(group, "demo", commands.demo).add_argument("output", metavar="OUT", type=Path)
    _command(group, "info", commands.info).add_argument("atlas", metavar="ATLAS")

    register = _command(group, "register", commands.register)
    register.add_argument("fixed", metavar="FIXED", help=_SCAN)
    register.add_argument("moving", metavar="MOVING", help=_SCAN)
    _output(register, "T.h5", "an ITK transform from fixed points to moving points")
    register.add_argument("--method", choices=REGISTRATION_METHODS, default=REGISTRATION_METHODS[0])

    organs = group.add_parser("organs", help="Build, use and validate an organ atlas.")
    _organ_commands(organs.add_subparsers(required=True, metavar="COMMAND"))
    return top
