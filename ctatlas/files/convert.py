"""Converts any labels, such as a corrected segmentation, to another format."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from ctatlas.files.atomic import check_output
from ctatlas.files.images import DICOM_ENDINGS, image_ending, open_image, stem
from ctatlas.files.label_names import names_beside, read_aliases, read_label_names
from ctatlas.files.labels import LabelNames, each_mask, list_outlines, unnamed
from ctatlas.files.results import TG263, Naming, check_result, result_ending, write_segments
from ctatlas.files.scans import scan_files, scan_grid
from ctatlas.files.tables import read_table
from ctatlas.jobs.progress import SILENT, Progress
from ctatlas.model.cohort import Outline, label_values
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Grid
from ctatlas.model.naming import Aliases
from ctatlas.model.segments import Segment, on_grid, volume_ml
from ctatlas.model.structure import Structure, anatomy_of, structure_key
from ctatlas.model.volume import Volume

_LOG = logging.getLogger(__name__)


def _label_names(labels: Path, names: Path | None) -> LabelNames | None:
    """A label map is named by `names`, by the table that came with it, or by a `dataset.json`."""
    table = labels.with_name(f"{stem(labels)}.volumes.csv")
    if names is None and table.is_file():
        columns = {"structure": ("structure",), "label": ("label",)}
        rows = read_table(table, columns, tuple(columns)).values()
        return {
            row["structure"]: (int(row["label"]),)
            for row in rows
            if "structure" in row and row.get("label", "").isdecimal()
        }
    names = names or names_beside(labels)
    return read_label_names(names) if names else None


def _outlines(labels: Path, names: Path | None, scan: Path | None) -> list[Outline]:
    """Every structure in the labels. Values that nothing names are not lost."""
    found = list_outlines(labels, None, scan)
    plain = all(o.values and o.name == unnamed(o.values[0]) for o in found)
    named = (_label_names(labels, names) if plain and image_ending(labels) else None) or {}
    covered = {value for values in named.values() for value in values}
    others = [outline for outline in found if not covered.intersection(outline.values)]
    return [Outline(name, labels, values) for name, values in named.items()] + others


def _chosen(outlines: list[Outline], wanted: Sequence[str], table: Aliases) -> list[Outline]:
    def keys(outline: Outline) -> set[str]:
        names = outline.name, table.standard(outline.name) or outline.name
        return {*map(structure_key, names), *map(str, outline.values)}

    for name in wanted:
        if not any(structure_key(name) in keys(outline) for outline in outlines):
            listed = ", ".join(outline.name for outline in outlines)
            raise InputError(
                f"{outlines[0].path} has no structure {name!r}. Choose from: {listed}."
            )
    asked = set(map(structure_key, wanted))
    return [outline for outline in outlines if not asked or asked & keys(outline)]


def _placed(outline: Outline, mask: Volume, grid: Grid) -> Volume:
    inside = on_grid(mask, grid)
    if inside is None:
        raise InputError(
            f"{outline.path} has {outline.name} outside the scan. Check that these labels belong "
            "to it and have its origin and orientation."
        )
    if not grid.contains(mask.grid.corners_lps()).all() and volume_ml(inside) < 0.95 * volume_ml(
        mask
    ):
        _LOG.warning("%s reaches beyond the scan, and is cut off there.", outline.name)
    return inside


def _segment(
    outline: Outline, name: str, value: int, mask: Volume | None, table: Aliases
) -> Segment:
    structure = Structure(table.standard(outline.name) or outline.name, value)
    own_terms = None if anatomy_of(structure.name) else outline.terminology
    colour = outline.colour or structure.colour
    return Segment(name, value, colour, own_terms or structure.terminology, mask)


def convert_labels(
    labels: str | Path,
    out: str | Path,
    scan: str | Path | None = None,
    *,
    structures: Sequence[str] = (),
    names: str | Path | None = None,
    naming: Naming = TG263,
    progress: Progress = SILENT,
) -> list[Segment]:
    """Write labels of any format, on the grid of their `scan`, in the format that `out` ends in.

    `.dcm` is an RT Structure Set and `.seg.dcm` a DICOM Segmentation; these and `.seg.nrrd` keep
    overlaps. `names` is a `dataset.json` for a label map. The scan of DICOM labels is looked for
    beside them if it is not given.
    """
    labels, out, table = Path(labels), Path(out), read_aliases(naming.aliases)
    source = Path(scan) if scan else None
    check_result(out, source)
    progress.report(0, "Reading the labels")
    outlines = _outlines(labels, Path(names) if names else None, source)
    if not outlines:
        raise InputError(f"{labels} holds no structure. Check that it is the right file.")
    outlines, source = _chosen(outlines, structures, table), source or outlines[0].scan
    if not source and (result_ending(out) in DICOM_ENDINGS or not image_ending(outlines[0].path)):
        raise InputError(f"{labels} needs its scan to become {out.name}. Give that with --scan.")
    check_output(out, [*(o.path for o in outlines), *(scan_files(source) if source else ())])
    grid = scan_grid(source) if source else open_image(outlines[0].path).grid
    masks = [
        (outline, mask and _placed(outline, mask, grid)) for outline, mask in each_mask(outlines)
    ]
    if not any(mask for _, mask in masks):
        raise InputError(f"{labels} is empty for every structure. Check that it is the right file.")
    written = naming.names([outline.name for outline, _ in masks], out)
    values = label_values({str(n): outline.values for n, (outline, _) in enumerate(masks)})
    segments = [
        _segment(outline, name, value, mask, table)
        for (outline, mask), name, value in zip(masks, written, values.values(), strict=True)
    ]
    progress.report(0.5, "Writing")
    write_segments(segments, grid, out, source, automatic=False)
    return segments
