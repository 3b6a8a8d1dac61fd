"""Pairs scans with the files that belong to them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctatlas.bones.subjects import BoneSubject
from ctatlas.files.images import images_in, is_dicom, stem, visible
from ctatlas.files.limits import check_count
from ctatlas.files.listing import list_cohort
from ctatlas.files.scans import find_scans
from ctatlas.model.cohort import distinct_names
from ctatlas.model.errors import InputError
from ctatlas.studies.batches import scan_names


def _by_name(folder: Path) -> dict[str, Path]:
    others = [path for path in visible(folder) if path.is_dir() or is_dicom(path)]
    return {stem(path): path for path in images_in(folder) + others}


def named_like(scans: Sequence[Path], given: str | Path | None, what: str) -> dict[Path, Path]:
    """For each scan that has them, the labels of its name in the folder `given`.

    For a single scan, `given` may be the labels themselves. Scans that share a name, as `ct` does,
    go by `FOLDER_ct`.
    """
    if given is None:
        return {}
    if not Path(given).exists():
        raise InputError(f"{given} does not exist. Check the path of the {what}.")
    by_name = _by_name(Path(given)) if Path(given).is_dir() else {}
    names = zip(scans, scan_names(scans), strict=True)
    found = {scan: by_name[name] for scan, name in names if name in by_name}
    if not found and len(scans) > 1:
        raise InputError(f"{given} has no {what} named like the scans. Give a folder that has.")
    return found or {scans[0]: Path(given)}


def _listed(sources: Sequence[str | Path]) -> Iterator[BoneSubject]:
    """Only those from a table have a name yet."""
    for source in map(Path, sources):
        if source.suffix.lower() not in (".csv", ".tsv", ".txt"):
            yield from (BoneSubject("", scan) for scan in find_scans([source]))
            continue
        for n, row in enumerate(list_cohort(source)):
            # The name will be that of a file. A row without a scan needs a path of its own.
            name, scan = (
                re.sub(r'[\\/:*?"<>|\0-\x1f]|^\.', "_", row.name),
                row.scan or source / str(n),
            )
            yield BoneSubject(name, scan, row.labels, label_names=row.names, problem=row.problem)


def cohort_of(
    template: Path,
    scans: Sequence[str | Path],
    mirror: Sequence[str | Path],
    labels: str | Path | None,
    hold_out: int,
) -> list[BoneSubject]:
    """The template, then the others. A scan and its mirror image are held out together."""
    by_scan = {(template.resolve(), False): BoneSubject("", template)}
    for sources, mirrored in ((scans, False), (mirror, True)):
        for subject in _listed(sources):
            by_scan[subject.scan.resolve(), mirrored] = replace(subject, mirrored=mirrored)
    check_count(len(by_scan), "The cohort")
    people = {person: subject.scan for (person, _), subject in by_scan.items()}
    others, paths = list(people)[1:], list(people.values())
    if not 0 <= hold_out <= len(others):
        raise InputError(f"{hold_out} scans cannot be held out of {len(others)}. Hold out fewer.")
    held = {others[n] for n in np.random.default_rng(0).permutation(len(others))[:hold_out]}
    own, stems = (
        named_like(paths, labels, "labels"),
        dict(zip(people, scan_names(paths), strict=True)),
    )
    names = distinct_names(
        [(s.name or stems[person]) + "-mirrored" * s.mirrored for (person, _), s in by_scan.items()]
    )
    return [
        replace(s, name=name, labels=s.labels or own.get(people[person]), held_out=person in held)
        for name, ((person, _), s) in zip(names, by_scan.items(), strict=True)
    ]
