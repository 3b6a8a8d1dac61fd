"""Finds the CT volume that a folder, or one of its files, stands for."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ctatlas.files.dicom.headers import LABEL_MODALITIES, Header, read_header
from ctatlas.files.dicom.stacks import Stack, stacks_of
from ctatlas.files.images import folders_under, is_dicom, visible
from ctatlas.model.errors import InputError

#: Images that a user may mistake for a CT scan.
_OTHER_SCANS = {"MR", "PT", "NM", "US"}


def headers_in(folder: Path) -> Iterator[Header]:
    """The DICOM files directly in a folder."""
    files = [path for path in visible(folder) if path.is_file() and path.name != "DICOMDIR"]
    endings = set()
    for path in files:
        if is_dicom(path):
            endings.add(path.suffix.lower().strip(".0123456789"))
            yield read_header(path)
    for path in files:
        named_alike = path.suffix.lower().strip(".0123456789") in endings
        if named_alike and any(map(str.isdigit, path.name)) and path.stat().st_size < 132:
            raise InputError(f"{path} is empty or cut short. Copy it again, or delete it.")


def stacks_in(folder: Path) -> list[Stack]:
    return stacks_of(piece for header in headers_in(folder) for piece in header.slices)


def label_files(folder: Path) -> list[Path]:
    """The RT Structure Sets and Segmentations directly in a folder."""
    return [header.path for header in headers_in(folder) if header.modality in LABEL_MODALITIES]


def holds_scan(folder: Path) -> bool:
    """Whether DICOM images other than scouts are directly in the folder, usable or not."""
    try:
        return any(h.slices or h.modality in _OTHER_SCANS for h in headers_in(folder))
    except InputError:
        return True


def address(stack: Stack) -> Path:
    """The path that stands for a volume: its folder if that is enough, or else a slice."""
    return stack.folder if len(stacks_in(stack.folder)) == 1 else min(stack.files)


def _no_volume(path: Path, headers: list[Header]) -> InputError:
    kinds = sorted({header.modality for header in headers} - {"CT", ""})
    if kinds and not any(header.slices for header in headers):
        return InputError(f"{path} holds DICOM {' and '.join(kinds)}, not CT. Give a CT series.")
    return InputError(
        f"{path} holds no series of CT slices, or is a scout or a single image. "
        "Give the folder of a whole series."
    )


def find_stack(path: Path) -> Stack:
    """The only CT volume in or under a folder, or the one that a file is a slice of."""
    if path.is_file():
        own = {(piece.uid, *piece.position_lps) for piece in read_header(path).slices}
        series = {piece.series for piece in read_header(path).slices}
        stacks = [
            stack
            for stack in (stacks_in(path.parent) if own else [])
            if any((s.uid, *s.position_lps) in own and s.series in series for s in stack.slices)
        ]
        if not stacks:
            raise _no_volume(path, [read_header(path)])
    else:
        stacks = stacks_in(path) or [s for folder in folders_under(path) for s in stacks_in(folder)]
        if not stacks:
            raise _no_volume(path, [h for f in folders_under(path) for h in headers_in(f)])
    if len(stacks) == 1:
        return stacks[0]
    listed = "".join(f"\n  {min(stack.files)}  ({stack.describe()})" for stack in stacks[:20])
    remedy = "To choose one, give any of its slices in place of the folder"
    if path.is_file():
        remedy = "Export the one to use on its own"
    raise InputError(f"{path} holds {len(stacks)} CT volumes. {remedy}:{listed}")
