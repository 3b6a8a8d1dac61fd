"""Label maps, Slicer segmentations and folders of masks."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ctatlas.files.images import image_ending, images_in, open_image, read_image, stem, write_image
from ctatlas.model.cohort import Outline
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array
from ctatlas.model.structure import Structure
from ctatlas.model.volume import Volume

#: The label values that each name stands for.
LabelNames = Mapping[str, tuple[int, ...]]

_MOST_UNNAMED = 255


def unnamed(value: int) -> str:
    """The name of a label value that nothing names."""
    return f"label {value}"


def _read_values(path: Path) -> Volume:
    volume = read_image(path)
    array = volume.array
    if array.dtype.kind == "f":
        array = np.rint(array)
        if not np.abs(array - volume.array).max() < 0.01:
            raise InputError(
                f"{path} holds fractions, not label values. Export the labels again; if they are "
                "resampled, use nearest-neighbour interpolation."
            )
    if array.min() < 0:
        raise InputError(f"{path} holds negative values, so it is a scan. Give its labels.")
    return Volume(array, volume.grid)


def _segments(path: Path) -> list[Outline]:
    """The segments that a Slicer segmentation's header lists."""
    reader = open_image(path)
    header = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    segments = []
    for n in itertools.takewhile(lambda n: f"Segment{n}_Name" in header, itertools.count()):
        # Before Slicer 4.11 each segment had a layer to itself, and no label value.
        value = header.get(f"Segment{n}_LabelValue")
        layer = int(header.get(f"Segment{n}_Layer", n))
        name = header[f"Segment{n}_Name"]
        segments.append(Outline(name, path, (int(value),) if value else (), layer))
    return segments


def list_outlines(path: Path, names: LabelNames | None = None) -> list[Outline]:
    """The structures in a folder of masks, a Slicer segmentation or a label map.

    A label map's values mean what `names` says; without that, each is called `unnamed`.
    """
    if path.is_dir():
        if masks := images_in(path):
            return [Outline(stem(mask), mask) for mask in masks]
        raise InputError(f"{path} holds no masks. Put one image file for each structure in it.")
    if segments := _segments(path):
        return segments
    if names is None:
        values = [int(value) for value in np.unique(_read_values(path).array) if value]
        if len(values) > _MOST_UNNAMED:
            raise InputError(f"{path} holds {len(values)} different values. Give a label map.")
        names = {unnamed(value): (value,) for value in values}
    return [Outline(name, path, values) for name, values in names.items()]


def _mask(labels: Volume, outline: Outline) -> Array:
    layers = labels.array.reshape(*labels.grid.shape, -1)
    if outline.layer >= layers.shape[3]:
        raise InputError(f"{outline.path} lacks the layer of {outline.name}. Save it again.")
    array = layers[..., outline.layer]
    if outline.values:
        return np.asarray(np.logical_or.reduce([array == value for value in outline.values]))
    if ((array > 0) & (array < array.max())).any():
        raise InputError(
            f"{outline.path} holds several label values, but a folder of masks needs one "
            "structure in each file. List it in a cohort table or move it out of the folder."
        )
    return array > 0


def read_masks(outlines: Iterable[Outline]) -> dict[str, Volume]:
    """Each structure that is not empty, as a boolean volume cropped to it and a border."""
    by_file = defaultdict(list)
    for outline in outlines:
        by_file[outline.path].append(outline)
    masks: dict[str, Volume] = {}
    for path, in_file in by_file.items():
        labels = _read_values(path)
        if labels.array.ndim == 3:
            labels = labels.trimmed() or labels
        for outline in in_file:
            if mask := Volume(_mask(labels, outline), labels.grid).trimmed():
                if outline.name in masks:
                    raise InputError(
                        f"{path} labels {outline.name} a second time for one scan. "
                        "Rename or remove one of the two."
                    )
                masks[outline.name] = mask.bordered(2)
    return masks


def write_labels(labels: Volume, structures: Sequence[Structure], path: str | Path) -> None:
    """Write a label map. A `.seg.nrrd` also gets the names and colours, for Slicer."""
    fields = {}
    if image_ending(Path(path)) == ".seg.nrrd":
        fields["Segmentation_MasterRepresentation"] = "Binary labelmap"
        fields["Segmentation_ContainedRepresentationNames"] = "Binary labelmap|"
        fields["Segmentation_ReferenceImageExtentOffset"] = "0 0 0"
        for n, structure in enumerate(structures):
            segment = {
                "ID": f"Segment_{structure.value}",
                "Name": structure.name,
                "NameAutoGenerated": "0",
                "Color": " ".join(f"{part / 255:.4f}" for part in structure.colour),
                "ColorAutoGenerated": "0",
                "LabelValue": str(structure.value),
                "Layer": "0",
                "Extent": " ".join(f"0 {count - 1}" for count in labels.grid.size),
                "Tags": f"TerminologyEntry:{structure.terminology.slicer_entry}|",
            }
            fields |= {f"Segment{n}_{key}": text for key, text in segment.items()}
    write_image(labels, Path(path), fields)
