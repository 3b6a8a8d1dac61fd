"""Segments scan files and writes the results."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ctatlas.files.atomic import check_output, staged
from ctatlas.files.images import check_writable, image_ending, stem, write_image
from ctatlas.files.labels import write_labels
from ctatlas.files.organ_atlas import load_organ_atlas
from ctatlas.files.scans import find_scans, read_scan
from ctatlas.files.tables import write_table
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.segmentation import Measurement, Segmentation
from ctatlas.model.volume import Volume
from ctatlas.organs.segment import probability_percent, segment
from ctatlas.studies.batches import Outcome, output_paths, run_batch
from ctatlas.studies.overlay import overlay_png


def _write_volumes(path: Path, outcomes: Iterable[Outcome[tuple[Measurement, ...]]]) -> None:
    rows: list[tuple[object, ...]] = []
    for outcome in outcomes:
        name = stem(outcome.output)
        rows += [
            (name, m.structure.name, m.structure.value, m.volume_ml, m.mean_hu, m.note)
            for m in outcome.result or ()
        ] or [(name, "", "", "", "", outcome.error)]
    write_table(path, ["scan", "structure", "label", "volume_ml", "mean_hu", "note"], rows)


def write_segmentation(
    result: Segmentation, scan: Volume, path: str | Path, *, probabilities: bool = False
) -> None:
    """Write the labels to `path`, and beside them the volumes, an overlay and any probabilities."""
    path = Path(path)
    name, ending = stem(path), image_ending(path).removeprefix(".seg")
    with staged(path.parent) as out:
        write_labels(result.labels, result.structures, out / path.name)
        _write_volumes(out / f"{name}.volumes.csv", [Outcome(path, path, result.measurements)])
        picture = overlay_png(scan, result.labels, result.structures)
        (out / f"{name}.overlay.png").write_bytes(picture)
        for structure in result.structures if probabilities else ():
            file = re.sub(r"\W+", "_", f"{structure.value} {structure.name}")[:80] + ending
            percent = probability_percent(result, structure.name)
            write_image(percent, out / f"{name}.probabilities" / file)


def segment_files(
    atlas: str | Path,
    scans: Sequence[str | Path],
    out: str | Path,
    *,
    ending: str = ".nii.gz",
    probabilities: bool = False,
    progress: Progress = SILENT,
) -> list[Outcome[tuple[Measurement, ...]]]:
    """Segment files, DICOM folders or folders of them with the atlas file.

    For one scan `out` may be a file, whose ending picks the format. Otherwise it is a folder for
    files with `ending`, and a scan that is refused does not stop the others.
    """
    paths, out = find_scans(scans), Path(out)
    targets = output_paths(paths, out, ending)
    for target in targets:
        check_writable(target)
        check_output(target, [*paths, Path(atlas)])
    progress.report(0, "Reading the atlas")
    loaded = load_organ_atlas(atlas)

    def job(path: Path, target: Path, part: Progress) -> tuple[Measurement, ...]:
        reading, segmenting, writing = part.split(1, 10, 1)
        reading.report(0, "Reading the scan")
        scan = read_scan(path)
        check_writable(target, scan.grid)
        result = segment(loaded, scan, segmenting)
        writing.report(0, "Writing")
        write_segmentation(result, scan, target, probabilities=probabilities)
        return result.measurements

    outcomes = run_batch(job, paths, targets, progress)
    if targets != [out]:
        _write_volumes(out / "volumes.csv", outcomes)
    return outcomes
