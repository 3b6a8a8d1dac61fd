"""Each command: one call to the library, and what is printed. Docstrings are the help text."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import ctatlas
from ctatlas.cli.display import print_table, progress_bar
from ctatlas.model.settings import OrganSettings

if TYPE_CHECKING:
    from ctatlas.studies.validation import Validation


def _settings(arguments: Namespace) -> OrganSettings:
    return OrganSettings(**{f.name: getattr(arguments, f.name) for f in fields(OrganSettings)})


def _print_validation(validation: Validation, arguments: Namespace) -> None:
    rows = [
        (s.name, f"{mean.dice:.3f}", f"{mean.mean_surface_distance_mm:.2f}", f"{mean.hd95_mm:.1f}")
        for s, mean in validation.means().items()
    ]
    print(validation.description)
    print_table(("structure", "Dice", "surface mm", "HD95 mm"), rows)
    print(f"Report: {arguments.output / 'report.html'}")


def _print_atlas(path: str) -> None:
    summary = ctatlas.describe_atlas(path)
    print(f"{path}: organ atlas, format {summary.format_version}")
    print(f"Members: {summary.members} (reference {summary.reference_key})")
    print(f"Hounsfield units: {summary.hu[0]:g} to {summary.hu[1]:g}")
    print("Settings:", ", ".join(f"{k} {v}" for k, v in asdict(summary.settings).items()))
    rows = [
        (
            s.name,
            str(s.value),
            str(len(ml)),
            f"{sum(ml) / len(ml):.1f}",
            f"{min(ml):.1f} to {max(ml):.1f}",
        )
        for s, ml in summary.volumes_ml.items()
    ]
    print_table(("structure", "label", "members", "mean ml", "range ml"), rows)
    if summary.simulated:
        print("It was built from simulated scans, and refuses real ones.")
    else:
        print("It holds its members' images, cropped to the region. Guard it as you do the scans.")


def demo(arguments: Namespace) -> None:
    """Build an atlas from simulated scans, segment another and write a report."""
    with progress_bar(quiet=arguments.quiet) as progress:
        validation = ctatlas.run_demo(arguments.output, progress=progress)
    _print_validation(validation, arguments)


def info(arguments: Namespace) -> None:
    """Describe an atlas file."""
    _print_atlas(arguments.atlas)


def register(arguments: Namespace) -> None:
    """Register one scan to another."""
    with progress_bar(quiet=arguments.quiet) as progress:
        ctatlas.register_files(
            arguments.fixed, arguments.moving, arguments.output, arguments.method, progress
        )


def build(arguments: Namespace) -> None:
    """Build an atlas from one or more labelled scans."""
    with progress_bar(quiet=arguments.quiet) as progress:
        ctatlas.build_files(
            arguments.cohorts,
            arguments.output,
            _settings(arguments),
            structures=arguments.structures,
            progress=progress,
        )
    _print_atlas(arguments.output)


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
    for outcome in outcomes:
        if outcome.error:
            print(f"ctatlas: {outcome.error}", file=sys.stderr)
            continue
        rows = [
            (
                m.structure.name,
                f"{m.volume_ml:.1f}",
                f"{m.mean_hu:.0f}" if m.volume_ml else "",
                m.note,
            )
            for m in outcome.measurements
        ]
        print(outcome.labels)
        print_table(("structure", "ml", "mean HU", ""), rows)
    return int(any(outcome.error for outcome in outcomes))


def validate(arguments: Namespace) -> None:
    """Cross-validate on a labelled cohort and write a report."""
    with progress_bar(quiet=arguments.quiet) as progress:
        validation = ctatlas.validate_files(
            arguments.cohorts,
            arguments.output,
            _settings(arguments),
            structures=arguments.structures,
            folds=arguments.folds,
            atlas_size=arguments.atlas_size,
            progress=progress,
        )
    _print_validation(validation, arguments)
