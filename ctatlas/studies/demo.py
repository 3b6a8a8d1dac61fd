"""The demo: from nothing to a scored segmentation, on phantoms."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ctatlas.files.atomic import check_output, staged
from ctatlas.files.cohorts import read_cohort
from ctatlas.files.images import write_image
from ctatlas.files.organ_atlas import save_organ_atlas
from ctatlas.files.scans import read_scan
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.errors import InputError
from ctatlas.model.settings import DEFAULTS, OrganSettings
from ctatlas.organs.build import build_organ_atlas
from ctatlas.organs.segment import segment
from ctatlas.studies.batch import write_segmentation
from ctatlas.studies.phantom import ORGANS, STRUCTURES, make_phantom
from ctatlas.studies.report import write_report
from ctatlas.studies.validation import Validation, scored_case

_ATLAS = "phantom.ctatlas"


def write_phantoms(
    folder: Path, seeds: Sequence[int], spacing_mm: float = 2.0, progress: Progress = SILENT
) -> None:
    """Write a cohort of phantoms in the Decathlon layout, with slices half as thick again."""

    def write(seed: int) -> None:
        phantom = make_phantom(seed, (spacing_mm, spacing_mm, 1.5 * spacing_mm))
        write_image(phantom.scan, folder / "imagesTr" / f"phantom_{seed}.nii.gz")
        write_image(phantom.labels, folder / "labelsTr" / f"phantom_{seed}.nii.gz")

    progress.map(write, seeds, "Making phantoms")
    labels = {str(structure.value): structure.name for structure in STRUCTURES}
    about = {"description": "Simulated CT", "labels": labels}
    (folder / "dataset.json").write_text(json.dumps(about, indent=2), encoding="utf-8")


def run_demo(
    out: str | Path,
    subjects: int = 6,
    settings: OrganSettings = DEFAULTS,
    progress: Progress = SILENT,
) -> Validation:
    """Make phantoms, build an atlas, segment one more phantom and write its report into `out`."""
    out = Path(out)
    check_output(out, folder=True)
    if out.exists() and any(out.iterdir()) and not (out / _ATLAS).exists():
        raise InputError(f"{out} has other files in it. Give the demo a new or empty folder.")
    making, making_more, building, segmenting = progress.split(subjects, 1, 6 * subjects, 5)
    with staged(out) as folder:
        write_phantoms(folder / "cohort", range(1, subjects + 1), settings.spacing_mm, making)
        write_phantoms(folder / "unseen", [0], settings.spacing_mm, making_more)
        cohort = read_cohort(folder / "cohort", structures=ORGANS)
        atlas = replace(build_organ_atlas(cohort, settings, building), simulated=True)
        save_organ_atlas(atlas, folder / _ATLAS)
        unseen = read_cohort(folder / "unseen").subjects[0]
        scan = read_scan(unseen.scan)
        result = segment(atlas, scan, segmenting)
        write_segmentation(result, scan, folder / f"{unseen.name}.seg.nrrd")
        description = (
            f"Simulated data: one unseen phantom, segmented with an atlas of {subjects} others. "
            "Phantoms are far easier than patients, so these are not clinical figures."
        )
        validation = Validation(description, settings, (scored_case(atlas, unseen, scan, result),))
        write_report(validation, folder)
    return validation
