"""What the commands print."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ctatlas
from ctatlas.cli.display import print_table

if TYPE_CHECKING:
    from ctatlas.files.bone_atlas import BoneSummary
    from ctatlas.files.organ_atlas import OrganSummary
    from ctatlas.model.segmentation import Measurement
    from ctatlas.studies.batches import Outcome
    from ctatlas.studies.bone_batch import MeshFacts
    from ctatlas.studies.organ_validation import Validation


def _print_organ_atlas(summary: OrganSummary) -> None:
    print(f"Members: {summary.members} (reference {summary.reference_key})")
    print(f"Hounsfield units: {summary.hu[0]:g} to {summary.hu[1]:g}")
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
    if not summary.simulated:
        print("It holds its members' images, cropped to the region. Guard it as you do the scans.")


def _print_bone_atlas(summary: BoneSummary) -> None:
    print("Bones:", ", ".join(f"{s.name} ({s.value})" for s in summary.structures))
    density = "with density" if summary.has_density else "without density: every scan was clipped"
    print(f"Mesh: {summary.vertices} vertices and {summary.elements} elements, {density}")
    print(
        f"Members: {summary.members}; held out: {summary.held_out}; failed: {len(summary.failures)}"
    )
    sizes = (f"{d / math.sqrt(summary.vertices):.2f}" for d in summary.mode_deviations_mm[:5])
    print(
        f"Modes: {len(summary.mode_deviations_mm)}; mm at a vertex for one SD: {', '.join(sizes)}"
    )
    print("Landmarks:", ", ".join(summary.landmarks) or "none")
    rows = [
        (str(n), f"{change.mean_mm:.3f}", f"{change.modes_mm:.3f}", f"{change.overlap:.3f}")
        for n, change in enumerate(summary.changes, 1)
    ]
    if rows:
        print_table(("iteration", "mean moved mm", "modes moved mm", "overlap"), rows)
    if not summary.simulated:
        print("It holds each subject's bones and their mean image. Guard it as you do the scans.")


def print_atlas(path: str | Path) -> None:
    from ctatlas.files.bone_atlas import BoneSummary  # noqa: PLC0415 - keeps `--help` quick

    summary = ctatlas.describe_atlas(path)
    kind = "bone" if isinstance(summary, BoneSummary) else "organ"
    print(f"{path}: {kind} atlas, format {summary.format_version}")
    print("Settings:", ", ".join(f"{k} {v}" for k, v in asdict(summary.settings).items()))
    if isinstance(summary, BoneSummary):
        _print_bone_atlas(summary)
    else:
        _print_organ_atlas(summary)
    if summary.simulated:
        print("It was built from simulated scans, and refuses real ones.")


def print_validation(validation: Validation, folder: Path) -> None:
    rows = [
        (s.name, f"{mean.dice:.3f}", f"{mean.mean_surface_distance_mm:.2f}", f"{mean.hd95_mm:.1f}")
        for s, mean in validation.means().items()
    ]
    print(validation.description)
    print_table(("structure", "Dice", "surface mm", "HD95 mm"), rows)
    print(f"Report: {folder / 'report.html'}")


def print_measurements(measurements: Sequence[Measurement]) -> None:
    rows = [
        (m.structure.name, f"{m.volume_ml:.1f}", f"{m.mean_hu:.0f}" if m.volume_ml else "", m.note)
        for m in measurements
    ]
    print_table(("structure", "ml", "mean HU", ""), rows)


def print_mesh(facts: MeshFacts) -> None:
    angle = f"smallest dihedral angle {facts.least_angle_degrees:.1f} degrees"
    print(f"{facts.vertices} vertices, {facts.elements} elements, {angle}")
    print_table(("bone", "ml"), [(name, f"{ml:.1f}") for name, ml in facts.volumes_ml.items()])
    for note in facts.notes:
        print(note)


def print_outcomes(outcomes: Sequence[Outcome[Any]], print_result: Callable[[Any], None]) -> int:
    """Returns the exit status."""
    for outcome in outcomes:
        if outcome.error:
            print(f"ctatlas: {outcome.error}", file=sys.stderr)
        else:
            print(outcome.output)
            print_result(outcome.result)
    return int(any(outcome.error for outcome in outcomes))
