"""Segments scan files and writes the results."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctatlas.files.atomic import check_output, staged
from ctatlas.files.images import check_writable, image_ending, stem, write_image
from ctatlas.files.labels import write_labels
from ctatlas.files.organ_atlas import load_organ_atlas
from ctatlas.files.scans import find_scans, read_scan
from ctatlas.files.tables import write_table
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.atlas import OrganAtlas
from ctatlas.model.cohort import distinct_names
from ctatlas.model.errors import InputError
from ctatlas.model.segmentation import Measurement, Segmentation
from ctatlas.model.volume import Volume
from ctatlas.organs.segment import probability_percent, segment
from ctatlas.studies.overlay import overlay_png


@dataclass(frozen=True)
class Outcome:
    """What became of one scan: its labels were written, or there is an error."""

    scan: Path
    labels: Path
    measurements: tuple[Measurement, ...] = ()
    error: str = ""


def _write_volumes(path: Path, outcomes: Iterable[Outcome]) -> None:
    rows: list[tuple[object, ...]] = []
    for outcome in outcomes:
        name = stem(outcome.labels)
        rows += [
            (name, m.structure.name, m.structure.value, m.volume_ml, m.mean_hu, m.note)
            for m in outcome.measurements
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


def _output_names(scans: Sequence[Path]) -> list[str]:
    """The scans' own names; where these repeat, as `ct` does, with their folders' before them."""
    repeats = Counter(map(stem, scans))
    return distinct_names(
        [
            stem(s) if repeats[stem(s)] == 1 else f"{s.absolute().parent.name}_{stem(s)}"
            for s in scans
        ]
    )


def _segment_file(
    atlas: OrganAtlas, path: Path, out: Path, progress: Progress, *, probabilities: bool
) -> Outcome:
    reading, segmenting, writing = progress.split(1, 10, 1)
    reading.report(0, "Reading the scan")
    scan = read_scan(path)
    check_writable(out, scan.grid)
    try:
        result = segment(atlas, scan, segmenting)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    writing.report(0, "Writing")
    write_segmentation(result, scan, out, probabilities=probabilities)
    writing.report(1, "Writing")
    return Outcome(path, out, result.measurements)


def segment_files(
    atlas: str | Path,
    scans: Sequence[str | Path],
    out: str | Path,
    *,
    ending: str = ".nii.gz",
    probabilities: bool = False,
    progress: Progress = SILENT,
) -> list[Outcome]:
    """Segment files, DICOM folders or folders of them with the atlas file.

    For one scan `out` may be a file, whose ending picks the format. Otherwise it is a folder for
    files with `ending`, and a scan that is refused does not stop the others.
    """
    paths, out = find_scans(scans), Path(out)
    to_file = not out.is_dir() and bool(image_ending(out) or (len(paths) == 1 and out.suffix))
    if to_file and len(paths) > 1:
        raise InputError(f"{out} names one file, but there are {len(paths)} scans. Give a folder.")
    targets = [out] if to_file else [out / (name + ending) for name in _output_names(paths)]
    for target in targets:
        check_writable(target)
        check_output(target, [*paths, Path(atlas)])
    progress.report(0, "Reading the atlas")
    loaded, outcomes = load_organ_atlas(atlas), []
    for path, target, part in zip(paths, targets, progress.split(*[1] * len(paths)), strict=True):
        try:
            outcomes.append(_segment_file(loaded, path, target, part, probabilities=probabilities))
        except InputError as error:
            outcomes.append(Outcome(path, target, error=str(error)))
    if all(outcome.error for outcome in outcomes):
        raise InputError("\n".join(outcome.error for outcome in outcomes))
    if not to_file:
        _write_volumes(out / "volumes.csv", outcomes)
    return outcomes
