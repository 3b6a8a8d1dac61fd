"""Slicer markups: `.mrk.json` and `.fcsv`."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctatlas.files.atomic import replacing
from ctatlas.files.tables import read_text
from ctatlas.model.errors import InputError
from ctatlas.model.mesh import Landmarks

_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/"
    "Schema/markups-schema-v1.0.3.json#"
)
#: Old Slicer versions number the systems.
_TO_LPS = {"LPS": (1, 1, 1), "1": (1, 1, 1), "RAS": (-1, -1, 1), "0": (-1, -1, 1)}
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label"

_Rows = list[tuple[str, list[float]]]


def _in_lps(position: Sequence[float | str], system: str) -> list[float]:
    return [float(x) * sign for x, sign in zip(position, _TO_LPS[system.upper()], strict=True)]


def _json_rows(text: str) -> _Rows:
    rows: _Rows = []
    for markup in json.loads(text)["markups"]:
        for point in markup["controlPoints"]:
            name = str(point.get("label") or len(rows) + 1)
            if point.get("positionStatus", "defined") != "defined":
                raise ValueError(f"{name} has not been placed")
            rows.append((name, _in_lps(point["position"], markup.get("coordinateSystem", "LPS"))))
    return rows


def _fcsv_rows(text: str) -> _Rows:
    header = {key.lower(): value for key, value in re.findall(r"^# *(\w+) *= *(.*)$", text, re.M)}
    columns = [name.strip() for name in header.get("columns", _FCSV_COLUMNS).split(",")]
    system = header.get("coordinatesystem", "RAS").strip(", ")
    lines = (line for line in text.splitlines() if line.strip(", ") and not line.startswith("#"))
    points = (dict(zip(columns, cells, strict=False)) for cells in csv.reader(lines))
    return [
        (p.get("label") or str(n), _in_lps([p[a] for a in "xyz"], system))
        for n, p in enumerate(points, 1)
    ]


def read_landmarks(path: str | Path) -> Landmarks:
    """All control points of a markups file, in LPS."""
    text = read_text(Path(path))
    try:
        rows = _fcsv_rows(text) if Path(path).suffix.lower() == ".fcsv" else _json_rows(text)
        if not rows or not np.isfinite([position for _, position in rows]).all():
            raise ValueError("no points, or one without a position")
    except (ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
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
