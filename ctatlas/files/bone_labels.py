"""The label files of bones: the template's, and those that other subjects may have."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ctatlas.files.cohorts import read_label_names
from ctatlas.files.labels import list_outlines, read_masks, unnamed
from ctatlas.model.cohort import Cohort, Outline, Subject
from ctatlas.model.errors import InputError
from ctatlas.model.structure import Structure, other_side, structure_key
from ctatlas.model.volume import Volume


def _outlines(path: Path) -> list[Outline]:
    """A label map is named by a `dataset.json` beside it, or beside the `labelsTr` it is in."""
    home = path.absolute().parent
    key = (home.parent if home.name in ("labelsTr", "labelsTs") else home) / "dataset.json"
    return list_outlines(path, read_label_names(key) if key.exists() else None)


def read_bones(path: str | Path, structures: Sequence[str] = ()) -> dict[Structure, Volume]:
    """The masks in a label file or folder: all, or those with the given names or values."""
    path = Path(path)
    try:
        cohort = Cohort.merged([Subject("", path, tuple(_outlines(path)))]).only(structures)
    except InputError as error:
        raise InputError(str(error).replace("The cohort", str(path))) from error
    masks = read_masks(o for subject in cohort.subjects for o in subject.outlines)
    empty = [s.name for s in cohort.structures if s.name not in masks]
    if not masks or (structures and empty):
        raise InputError(
            f"{path} is empty for {', '.join(empty) or 'every label'}. Label the bone first."
        )
    return {s: masks[s.name] for s in cohort.structures if s.name in masks}


def read_subject_bones(
    path: Path, structures: Sequence[Structure], *, mirrored: bool
) -> dict[int, Volume]:
    """By atlas value, a subject's own masks: matched by name, or by value if either has no name."""
    outlines, chosen = _outlines(path), {}
    for structure in structures:
        key = other_side(structure.key) if mirrored else structure.key
        named = [o for o in outlines if structure_key(o.name) == key]
        numbered = [
            o
            for o in outlines
            if o.values == (structure.value,)
            and unnamed(structure.value) in (o.name, structure.name)
        ]
        if matches := named or numbered:
            chosen[structure.value] = matches[0]
    masks = read_masks(chosen.values())
    if not masks:
        names = ", ".join(structure.name for structure in structures)
        raise InputError(f"{path} has no labels for {names}. Use the template's names or values.")
    return {value: masks[o.name] for value, o in chosen.items() if o.name in masks}


def read_patches(path: str | Path) -> dict[str, Volume]:
    """Every segment of a label file, by its name."""
    return {structure.name: mask for structure, mask in read_bones(path).items()}
