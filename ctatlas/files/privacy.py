"""Keeps DICOM identifiers out of reports and atlases.

Folders and files are often named after the patient, so names and messages need this too.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, MutableSequence, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ctatlas.files.images import folders_under, is_dicom, visible
from ctatlas.model.cohort import distinct_names
from ctatlas.model.errors import InputError
from ctatlas.model.structure import clean_name

_UID = r"\d+(?:\.\d+){4,}"
_PATH = r"\S*[/\\]\S*[/\\]\S*|[^\s,(]+\.(?:dcm|nii|gz|nrrd|nhdr|mha|mhd|json|fcsv|csv)\b"
_NUMBERS = (
    *("PatientID", "OtherPatientIDs", "AccessionNumber", "StudyID", "PatientBirthDate"),
    *("StudyDate", "SeriesDate"),
)
_NAMES = ("PatientName", "OtherPatientNames", "ReferringPhysicianName")
#: Shorter ones, such as a study called 1, turn up everywhere by chance.
_SHORTEST = 3


def identifiers_in(header: Any) -> set[str]:
    """A DICOM header's numbers, dates and parts of names."""
    found: set[str] = set()
    for keyword in _NUMBERS + _NAMES:
        value = header.get(keyword) or ""
        for text in map(str, value if isinstance(value, MutableSequence) else [value]):
            found |= set(re.split(r"[\^=\s,]+", text)) if keyword in _NAMES else {text.strip()}
    return {text for text in found if len(text) >= (_SHORTEST if text.isascii() else 2)}


def _identifiers(scan: Path) -> set[str]:
    files = (file for folder in folders_under(scan) for file in visible(folder))
    with suppress(InputError, OSError):
        for file in filter(is_dicom, files if scan.is_dir() else [scan]):
            from ctatlas.files.dicom.headers import parsing, read_dataset

            with suppress(InputError), parsing(file):
                if found := identifiers_in(read_dataset(file, pixels=False)):
                    return found
    return set()


def without(text: str, identifiers: Iterable[str], mark: str) -> str:
    """The text with `mark` for each UID and identifier, however that is punctuated."""
    patterns = [_UID]
    for identifier in sorted(identifiers, key=len, reverse=True):
        if pattern := r"[\W_]?".join(map(re.escape, re.findall(r"[^\W_]", identifier))):
            # "Ann" is no part of "scanner", but "SmithJohn" has both.
            alone = len(identifier) < 5 and identifier.isascii()
            patterns.append(rf"(?<![a-z]){pattern}(?![a-z])" if alone else pattern)
    return re.sub("|".join(patterns), mark, text, flags=re.IGNORECASE)


def public_names(names: Sequence[str], scans: Sequence[Path]) -> list[str]:
    """The names of scans, with `subject-003` and so on for those that hold an identifier."""
    return distinct_names(
        [
            clean_name(name) if without(name, _identifiers(scan), "") == name else f"subject-{n:03}"
            for n, (name, scan) in enumerate(zip(names, scans, strict=True), 1)
        ]
    )


def scrubbed(text: str, scans: Iterable[Path]) -> str:
    """A message about some scans, without paths, UIDs or those scans' identifiers."""
    if not text:
        return text
    identifiers: set[str] = set()
    for scan in scans:
        identifiers |= _identifiers(scan)
        # Known folders first, because they may have spaces in them.
        for path in (scan.absolute(), *scan.absolute().parents, scan, *scan.parents):
            if len(path.parts) > 1 or (path == scan and path.name):
                text = re.sub(rf"(?<!\S){re.escape(str(path))}(?!\w)", "/./", text)
    return without(clean_name(re.sub(_PATH, "[file]", text)), identifiers, "[identifier]")
