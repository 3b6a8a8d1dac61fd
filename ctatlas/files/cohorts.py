"""Cohorts: Decathlon and nnU-Net folders, TotalSegmentator folders and CSV tables."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from ctatlas.files.images import images_in, stem, visible
from ctatlas.files.labels import LabelNames, list_outlines, unnamed
from ctatlas.files.scans import holds_dicom
from ctatlas.files.tables import read_table, read_text
from ctatlas.model.cohort import Cohort, Subject
from ctatlas.model.errors import InputError

_COLUMNS = {
    "scan": ("scan", "scans", "image", "images", "ct", "volume"),
    "labels": ("labels", "label", "label map", "segmentation", "segmentations", "mask", "masks"),
    "subject": ("subject", "id", "subject id", "case"),
    "names": ("names", "label names"),
}


def read_label_names(path: Path) -> LabelNames:
    """The `labels` of a `dataset.json`: value to name (Decathlon) or name to values (nnU-Net)."""
    try:
        labels = json.loads(read_text(path))["labels"]
        by_value = all(key.strip().isdigit() for key in labels)
        names: dict[str, tuple[int, ...]] = {}
        for key, entry in labels.items():
            text, values = (entry, key) if by_value else (key, entry)
            name = " ".join(text.split())
            if not name or not name.isprintable():
                raise ValueError(f"{text!r} is not a name")
            listed = values if isinstance(values, list) else [values]
            names[name] = names.get(name, ()) + tuple(int(v) for v in listed if int(v))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} does not name the label values ({error!r}). It must be JSON such as "
            '{"labels": {"1": "liver", "2": "spleen"}}.'
        ) from error
    in_order = sorted(names.items(), key=lambda item: item[1])
    return {name: values for name, values in in_order if values and name != "ignore"}


def _decathlon(folder: Path) -> list[Subject]:
    for part in ("dataset.json", "labelsTr"):
        if not (folder / part).exists():
            raise InputError(f"{folder} has imagesTr but no {part}. Add it beside imagesTr.")
    names = read_label_names(folder / "dataset.json")
    labels = {stem(path): path for path in images_in(folder / "labelsTr")}
    labels |= {path.name: path for path in visible(folder / "labelsTr") if path.is_dir()}
    scans = images_in(folder / "imagesTr") + list(filter(holds_dicom, visible(folder / "imagesTr")))
    subjects = []
    for scan in scans:
        name = stem(scan) if stem(scan) in labels else stem(scan).removesuffix("_0000")
        if name not in labels:
            raise InputError(
                f"{scan} has no labels of the same name in labelsTr. Add them, or move it out."
            )
        subjects.append(Subject(name, scan, tuple(list_outlines(labels.pop(name), names))))
    for path in labels.values():
        raise InputError(
            f"{path} has no scan of the same name in imagesTr. Add it, or move the labels out."
        )
    return subjects


def _total_segmentator_subject(folder: Path) -> Subject:
    scans = images_in(folder) + list(filter(holds_dicom, [folder, *visible(folder)]))
    scans = [scan for scan in scans if stem(scan).casefold() == "ct"] or scans
    if len(scans) != 1 or not (folder / "segmentations").is_dir():
        raise InputError(
            f"{folder} must hold one scan, such as ct.nii.gz, and a folder `segmentations` with "
            "its masks. Add what is missing, or move the folder out of the cohort."
        )
    return Subject(stem(folder), scans[0], tuple(list_outlines(folder / "segmentations")))


def _listed_path(table: Path, line: int, row: dict[str, str], column: str) -> Path:
    if column not in row:
        raise InputError(f"{table}, line {line}: no {column} given. Fill it in or delete the row.")
    path = table.parent / Path(row[column].strip('"').replace("\\", "/")).expanduser()
    if not path.exists():
        raise InputError(
            f"{table}, line {line}: {path} does not exist. Paths start from the table's folder."
        )
    return path


def _table(table: Path) -> list[Subject]:
    subjects = []
    for line, row in read_table(table, _COLUMNS, ("scan", "labels")).items():
        scan, labels = (_listed_path(table, line, row, column) for column in ("scan", "labels"))
        key = table.parent / "dataset.json"
        if "names" in row:
            key = _listed_path(table, line, row, "names")
        outlines = list_outlines(labels, read_label_names(key) if key.exists() else None)
        subjects.append(Subject(row.get("subject", stem(scan)), scan, tuple(outlines)))
    return subjects


def _subjects(path: Path) -> list[Subject]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file():
        return _table(path)
    if (path / "imagesTr").is_dir():
        return _decathlon(path)
    if (path / "segmentations").is_dir():
        return [_total_segmentator_subject(path)]
    folders = [folder for folder in visible(path) if folder.is_dir()] if path.is_dir() else []
    if any((folder / "segmentations").is_dir() for folder in folders):
        return [_total_segmentator_subject(folder) for folder in folders]
    raise InputError(
        f"{path} is not a cohort. Give a folder with imagesTr, labelsTr and dataset.json; a folder "
        "of subjects that each have a scan and `segmentations`; or a CSV table of scan and labels."
    )


def read_cohort(*paths: str | Path, structures: Sequence[str] = ()) -> Cohort:
    """List the subjects of one or more cohorts, and match their structures by name.

    `structures` keeps only those with the given names or label values.
    """
    subjects = []
    for path in map(Path, paths):
        found = _subjects(path)
        outlines = [outline for subject in found for outline in subject.outlines]
        if not outlines:
            raise InputError(f"{path} lists no labelled scan. Add at least one.")
        if len(paths) > 1 and any(o.values and o.name == unnamed(o.values[0]) for o in outlines):
            raise InputError(
                f"{path} does not name its label values, so it cannot be merged with another "
                "cohort. Put a dataset.json that names them beside it."
            )
        subjects += found
    return Cohort.merged(subjects).only(structures)
