"""`ctatlas bones ...`."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import ctatlas
from ctatlas.cli import options
from ctatlas.cli.display import print_table, progress_bar
from ctatlas.cli.summaries import print_atlas, print_mesh, print_outcomes
from ctatlas.model.settings import BoneSettings

_LABELS = "a label map, a .seg.nrrd or a folder of masks"


def mesh(arguments: Namespace) -> None:
    """Turn labels into a tetrahedral mesh."""
    with progress_bar(quiet=arguments.quiet) as progress:
        facts = ctatlas.mesh_file(
            arguments.labels,
            arguments.output,
            structures=arguments.structures,
            elements=arguments.elements,
            progress=progress,
        )
    print_mesh(facts)


def build(arguments: Namespace) -> int:
    """Build an atlas from one labelled scan and any number of unlabelled ones."""
    with progress_bar(quiet=arguments.quiet) as progress:
        failures = ctatlas.build_bone_files(
            arguments.scans,
            arguments.template,
            arguments.labels,
            arguments.output,
            options.settings_from(arguments, BoneSettings),
            structures=arguments.structures,
            landmarks=arguments.landmarks,
            hold_out=arguments.hold_out,
            subject_labels=arguments.subject_labels,
            mirror=arguments.mirror,
            meshes=arguments.meshes,
            progress=progress,
        )
    print_atlas(arguments.output)
    for name, reason in failures.items():
        print(f"ctatlas: {name} was kept out of the atlas: {reason}.", file=sys.stderr)
    return int(bool(failures))


def fit(arguments: Namespace) -> int:
    """Fit the atlas's mesh to new scans."""
    extras = ctatlas.Extras(
        arguments.labels_out, arguments.surface_out, arguments.weights_out, arguments.landmarks_out
    )
    with progress_bar(quiet=arguments.quiet) as progress:
        outcomes = ctatlas.fit_files(
            arguments.atlas,
            arguments.scans,
            arguments.output,
            extras,
            labels=arguments.labels,
            mirrored=arguments.mirror,
            progress=progress,
        )
    return print_outcomes(outcomes, print_mesh)


def validate(arguments: Namespace) -> None:
    """Measure how well an atlas has converged and generalises, and write a report."""
    with progress_bar(quiet=arguments.quiet) as progress:
        found = ctatlas.validate_bone_file(
            arguments.atlas, arguments.output, arguments.labels, progress
        )
    if found.residuals:
        last = [r for r in found.residuals if r[:2] == found.residuals[-1][:2]]
        rows = [(str(r.modes), f"{r.vertex_mm:.2f}", f"{r.surface_mm:.2f}") for r in last]
        print("Held-out subjects, approximated with the modes:")
        print_table(("modes", "vertex mm", "surface mm"), rows)
    print(f"Report: {arguments.output / 'report.html'}")


def _add_build(group: Any) -> None:
    command = options.add_command(group, build)
    option = command.add_argument
    option("scans", metavar="SCANS", nargs="*", help=f"each {options.SCAN}, or a folder of them")
    option("--template", metavar="CT", required=True, help="the labelled scan")
    option("--labels", metavar="LABELS", required=True, help=f"the template's: {_LABELS}")
    options.add_output(command, "ATLAS", "the atlas file to write")
    options.add_structures(command)
    option("--landmarks", metavar="L.mrk.json", help="points on the template, for every subject")
    option("--hold-out", metavar="N", type=int, default=0, help="keep N scans for validation")
    option("--meshes", metavar="DIR", help="write every subject's mesh there")
    option("--subject-labels", metavar="DIR", help="labels, named like their scans, to fit to")
    option("--mirror", metavar="SCAN", nargs="+", default=(), help="more scans, of the other side")
    options.add_settings(command, BoneSettings)


def add_commands(group: Any) -> None:
    command = options.add_command(group, mesh)
    command.add_argument("labels", metavar="LABELS", help=_LABELS)
    options.add_output(command, "MESH.vtu", "the mesh to write")
    options.add_structures(command)
    options.add_settings(command, BoneSettings, only=["elements"])

    _add_build(group)

    command = options.add_command(group, fit)
    option = command.add_argument
    options.add_atlas_and_scans(command)
    options.add_output(command, "OUT", "a folder; for one scan also a .vtu file")
    option(
        "--labels", metavar="LABELS", help="the scan's own labels to fit to, or a folder of them"
    )
    option("--mirror", action="store_true", help="fit the bones of the other side")
    option("--labels-out", metavar="L.nii.gz", type=Path, help="also write a label map")
    option("--surface-out", metavar="S.vtp", type=Path, help="also write the surface")
    option("--weights-out", metavar="W.csv", type=Path, help="also write the mode weights")
    option("--landmarks-out", metavar="L.mrk.json", type=Path, help="also write the landmarks")

    command = options.add_command(group, validate)
    command.add_argument("atlas", metavar="ATLAS")
    options.add_output(command, "DIR", "the folder for the tables and the report")
    command.add_argument(
        "--labels", metavar="DIR", help="independent labels, named like their scans"
    )
