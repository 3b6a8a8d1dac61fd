import json

import numpy as np
import pytest

from ctatlas import InputError, read_landmarks, write_landmarks
from ctatlas.model.mesh import Landmarks

POINT = {"label": "é, x", "position": [-1, -2, 3]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.mrk.json",
            json.dumps({"markups": [{"coordinateSystem": "RAS", "controlPoints": [POINT]}]}),
        ),
        ("old.fcsv", '# columns = label,x,y,z,sel,vis\n"é, x",-1,-2,3,1,1\n'),
        ("zero.FCSV", '\ufeff# CoordinateSystem = 0\r\n1,-1,-2,3,0,0,0,1,1,1,0,"é, x",,\r\n\r\n'),
        ("excel.fcsv", '"# CoordinateSystem = LPS";;\n1;1,0;2,00;3;0;0;0;1;1;1;0;é, x;;;2;0\n;;\n'),
        (
            "small.mrk.json",
            '{"markups": [{"coordinateUnits": "um", "controlPoints": '
            '[{"label": "é, x", "position": [1000, 2000, 3000]}]}, {"type": "Curve"}]}',
        ),
        ("title.fcsv", 'sep=,\nid,x,y,z\n1,-1,-2,3,0,0,0,1,1,1,0,"é,\n x\0"\n'),
        ("new.fcsv", '# CoordinateSystem = LPS,,,\n1,1,2,3,0,0,0,1,1,1,0,"é, x",,\n'),
    ],
)
def test_markups_come_back_in_lps(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    found = read_landmarks(tmp_path / name)
    assert (found.names, found.points_lps.tolist()) == (("é, x",), [[1, 2, 3]])


def test_landmarks_survive_a_round_trip(tmp_path, random):
    landmarks = Landmarks(("肝", "=1+1"), random.normal(0, 300, (2, 3)))
    write_landmarks(landmarks, tmp_path / "a.mrk.json")
    found = read_landmarks(tmp_path / "a.mrk.json")
    assert found.names == landmarks.names
    assert np.array_equal(found.points_lps, landmarks.points_lps)


@pytest.mark.parametrize(
    "points", [[], [POINT | {"positionStatus": "undefined"}], [{"position": [1, 2]}]]
)
def test_unplaced_points_are_refused(tmp_path, points):
    (tmp_path / "a.mrk.json").write_text(json.dumps({"markups": [{"controlPoints": points}]}))
    with pytest.raises(InputError, match="usable landmarks"):
        read_landmarks(tmp_path / "a.mrk.json")


def test_an_unplaced_point_in_an_fcsv_file_is_refused(tmp_path):
    columns = "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
    (tmp_path / "a.fcsv").write_text(f"{columns}\n1,0,0,0,0,0,0,1,1,1,0,pubis,,,0,0\n")
    with pytest.raises(InputError, match="pubis has not been placed"):
        read_landmarks(tmp_path / "a.fcsv")
