import pytest

from ctatlas.model.cohort import distinct_names
from ctatlas.model.errors import InputError
from ctatlas.model.settings import OrganSettings
from ctatlas.model.structure import structure_key


@pytest.mark.parametrize(
    "spellings",
    [
        ("right kidney", "Kidney_R", "kidney_right", "RightKidney", "Rt Kidney", "Kidney (R)"),
        ("spinal cord", "SpinalCord", "spinal_cord", "CORD"),
        ("gallbladder", "gall bladder", "Gall_Bladder"),
        ("rib_left_1", "left rib 1"),
    ],
)
def test_spellings_of_one_structure_match(spellings):
    assert len(set(map(structure_key, spellings))) == 1


def test_different_structures_stay_apart():
    names = [
        "Kidney_L",
        "Kidney_R",
        "kidney",
        "L 1",
        "R 1",
        "vertebrae_L1",
        "vertebrae_T1",
        "肝",
        "脾",
    ]
    assert len(set(map(structure_key, names))) == len(names)


def test_repeated_names_are_numbered():
    assert distinct_names(["ct", "CT", "ct-2", "b"]) == ["ct", "CT-2", "ct-2-2", "b"]


@pytest.mark.parametrize("setting", [{"spacing_mm": 0}, {"beta": float("nan")}, {"prior": "x"}])
def test_impossible_settings_are_refused_by_name(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        OrganSettings(**setting)
