"""Slicer markups: `.mrk.json` and `.fcsv`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctatlas.files.atomic import replacing
from ctatlas.files.tables import SEPARATORS, read_json, read_text, rows_of
from ctatlas.model.errors import InputError
from ctatlas.model.mesh import Landmarks

_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/"
    "Schema/markups-schema-v1.0.3.json#"
)
#: Old Slicer versions number the systems.
_TO_LPS = {"LPS": (1, 1, 1), "1": (1, 1, 1), "RAS": (-1, -1, 1), "0": (-1, -1, 1)}
_UNIT_MM = {"mm": 1, "um": 0.001}
_FARTHEST_MM = 1e5
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label"

_Rows = list[tuple[str, list[float]]]


def _in_lps(position: Sequence[float | str], system: str, unit_mm: float = 1) -> list[float]:
    if system.upper() not in _TO_LPS:
        raise ValueError(f"its coordinate system is {system}, not LPS or RAS")
    signs = _TO_LPS[system.upper()]
    return [float(x) * sign * unit_mm for x, sign in zip(position, signs, strict=True)]


def _json_rows(path: Path) -> _Rows:
    rows: _Rows = []
    for markup in read_json(path)["markups"]:
        system, unit = markup.get("coordinateSystem", "LPS"), markup.get("coordinateUnits", "mm")
        unit_mm = _UNIT_MM[unit if isinstance(unit, str) else unit[0]]
        for point in markup.get("controlPoints", ()):
            name = " ".join(str(point.get("label") or len(rows) + 1).split())
            if point.get("positionStatus", "defined") != "defined":
                raise ValueError(f"{name} has not been placed")
            rows.append((name, _in_lps(point["position"], system.strip(), unit_mm)))
    return rows


def _number(cell: str) -> str:
    """A spreadsheet may have saved a decimal comma. No place in a patient needs a thousands one."""
    return cell.replace(",", ".").replace("\u2212", "-")


def _fcsv_rows(path: Path) -> _Rows:
    text = read_text(path)
    options = [[cells for _, cells in rows_of(path, text, mark)] for mark in SEPARATORS]
    lines = max(options, key=lambda lines: sum(map(len, lines)))
    comments = "\n".join(",".join(cells) for cells in lines)
    header = {
        key.lower(): value for key, value in re.findall(r"^# *(\w+) *= *(.*)$", comments, re.M)
    }
    columns = header.get("columns", _FCSV_COLUMNS).lower().split(",")
    system = header.get("coordinatesystem", "RAS").strip(", ")
    rows: _Rows = []
    for cells in (cells for cells in lines if any(cells) and not cells[0].startswith("#")):
        point = dict(zip(columns, cells, strict=False))
        name = " ".join(point.get("label", "").split()) or str(len(rows) + 1)
        # Since Slicer 5 the status follows the named columns, and 2 means placed.
        if cells[len(columns) :][:1] in (["0"], ["1"], ["3"]) and "associatednodeid" in columns:
            raise ValueError(f"{name} has not been placed")
        rows.append((name, _in_lps([_number(point[axis]) for axis in "xyz"], system)))
    return rows


def read_landmarks(path: str | Path) -> Landmarks:
    """All control points of a markups file, in LPS."""
    path = Path(path)
    try:
        rows = _fcsv_rows(path) if path.suffix.lower() == ".fcsv" else _json_rows(path)
        if not rows or not np.abs([position for _, position in rows]).max() < _FARTHEST_MM:
            raise ValueError("no points, or one without a position")
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} does not hold usable landmarks ({error!r}). Place every point in Slicer, and "
            "save them as .mrk.json."
        ) from error
    return Landmarks(tuple(name for name, _ in rows), np.array([position for _, position in rows]))


def write_landmarks(landmarks: Landmarks, path: str | Path) -> None:
    """Write the points as a Slicer `.mrk.json` point list."""
    points = [
        {"label": name, "position": position, "positionStatus": "defined"}
        for name, position in zip(landmarks.names, landmarks.points_lps.tolist(), strict=True)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
    with replacing(Path(path)) as scratch:
        scratch.write_text(json.dumps({"@schema": _SCHEMA, "markups": [markup]}, indent=2))
