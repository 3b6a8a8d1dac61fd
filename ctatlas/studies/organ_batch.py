"""Segments scan files and writes the results."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from ctatlas.files.atomic import check_ending, check_output, staged
from ctatlas.files.control_points import read_guiding_points
from ctatlas.files.images import image_ending, stem, write_image
from ctatlas.files.label_names import read_aliases
from ctatlas.files.landmarks import write_landmarks
from ctatlas.files.organ_atlas import load_organ_atlas
from ctatlas.files.results import TG263, Naming, check_result, write_result
from ctatlas.files.scans import find_scans
from ctatlas.files.transforms import write_transform
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.errors import InputError
from ctatlas.model.segmentation import Measurement, Segmentation
from ctatlas.model.verdict import Verdict
from ctatlas.model.volume import Volume
from ctatlas.organs.segment import probability_percent, segment
from ctatlas.registration.fields import invert
from ctatlas.studies.batches import Outcome, output_paths, points_for, run_scans
from ctatlas.studies.overlay import overlay_png
from ctatlas.studies.review import write_review
from ctatlas.studies.volumes import write_volumes

Measurements = tuple[Measurement, ...]

_TRANSFORM_SPACING_MM = 4.0


def verdicts_of(measurements: Measurements) -> dict[str, Verdict]:
    return {found.structure.name: found.verdict for found in measurements}


def write_segmentation(
    result: Segmentation,
    scan: Volume,
    path: str | Path,
    source: str | Path,
    *,
    probabilities: bool = False,
    naming: Naming = TG263,
) -> None:
    """Write the labels to `path`, and beside them the volumes, an overlay and any probabilities.

    `source` is where the scan was read from. DICOM results refer to it, and carry the verdicts.
    """
    path, verdicts = Path(path), verdicts_of(result.measurements).items()
    name, ending = stem(path), image_ending(path).removeprefix(".seg") or ".nrrd"
    notes = {n: ": ".join(filter(None, astuple(verdict))) for n, verdict in verdicts}
    with staged(path.parent) as out:
        write_result(
            result.labels, result.structures, out / path.name, source, notes=notes, naming=naming
        )
        write_volumes(out / f"{name}.volumes.csv", [Outcome(path, path, result.measurements)], iter)
        picture = overlay_png(scan, result.labels, result.structures)
        (out / f"{name}.overlay.png").write_bytes(picture)
        for structure in result.structures if probabilities else ():
            file = (
                re.sub(r"\W+", "_", f"{structure.value} {structure.name}", flags=re.ASCII)[:80]
                + ending
            )
            percent = probability_percent(result, structure.name)
            write_image(percent, out / f"{name}.probabilities" / file)


def _extra_paths(
    asked: str | Path | None, ending: str, targets: Sequence[Path], out: Path
) -> dict[Path, Path]:
    """By output: `asked` itself beside a single file, or in a folder after each scan's name."""
    if asked is None:
        return {}
    check_ending(Path(asked), ending)
    if targets == [out]:
        return {out: Path(asked)}
    if Path(asked).parent != Path():
        raise InputError(f"{asked} cannot serve a folder of results. Give just a name for it.")
    return {target: target.with_name(f"{stem(target)}.{asked}") for target in targets}


def segment_files(
    atlas: str | Path,
    scans: Sequence[str | Path],
    out: str | Path,
    *,
    ending: str = ".nii.gz",
    probabilities: bool = False,
    naming: Naming = TG263,
    points: str | Path | None = None,
    points_out: str | Path | None = None,
    transform_out: str | Path | None = None,
    progress: Progress = SILENT,
) -> list[Outcome[Measurements]]:
    """Segment files, DICOM folders or folders of them with the atlas file.

    For one scan `out` may be a file, whose ending picks the format. Otherwise it is a folder for
    files with `ending`, a scan that is refused does not stop the others, and a rerun resumes.

    `points` is a markups file to start from, or a folder of them named like the scans.
    `points_out` gets the control points as they were found, and `transform_out` the transform
    from scan points to template points. In a folder their names follow each scan's.
    """
    paths, out = find_scans(scans), Path(out)
    targets, given = output_paths(paths, out, ending), points_for(paths, points)
    found_points = _extra_paths(points_out, ".mrk.json", targets, out)
    transforms = _extra_paths(transform_out, ".h5", targets, out)
    for target in targets:
        check_result(target)
    for path in (*targets, *found_points.values(), *transforms.values()):
        check_output(path, [*paths, *given.values(), Path(atlas)])
    aliases = read_aliases(naming.aliases)
    progress.report(0, "Reading the atlas")
    loaded = load_organ_atlas(atlas, lazy=True)

    def job(path: Path, scan: Volume, target: Path, part: Progress) -> Measurements:
        segmenting, writing = part.split(10, 1)
        check_result(target, path)
        start = given.get(path)
        guiding = read_guiding_points(start, loaded.control_points, scan.grid) if start else None
        result = segment(loaded, scan, segmenting, points=guiding)
        writing.report(0, "Writing")
        write_segmentation(result, scan, target, path, probabilities=probabilities, naming=naming)
        if found_points:
            write_landmarks(result.control_points, found_points[target])
        if transforms:
            grid = scan.grid.upright().rescaled(_TRANSFORM_SPACING_MM)
            write_transform(invert(result.from_template, grid), scan.grid, transforms[target])
        return result.measurements

    options = probabilities, str(points_out), str(transform_out), naming.local, aliases
    starts = {str(scan): path for scan, path in given.items()}
    outcomes = run_scans(job, paths, targets, (Path(atlas), options, starts), progress)
    if targets != [out]:
        write_volumes(out / "volumes.csv", outcomes, iter)
        write_review(out, outcomes, verdicts_of)
    return outcomes
