import os
import subprocess
import sys

import numpy as np
import pytest
from making import SPACING_MM, phantom, run, table, write_dicom

import ctatlas
from ctatlas.files.images import read_image, write_image


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def scan(tmp_path):
    write_image(phantom(0).scan, tmp_path / "scan.nii.gz")
    return tmp_path / "scan.nii.gz"


def test_info_lists_the_structures(atlas_file, capsys):
    assert run("info", atlas_file) == 0
    lines = capsys.readouterr().out.splitlines()
    liver = next(line for line in lines if line.startswith("liver")).split()
    true_ml = np.mean([np.sum(phantom(seed).labels.array == 1) * 0.096 for seed in range(1, 5)])
    assert liver[1:3] == ["1", "4"]
    assert float(liver[3]) == pytest.approx(true_ml, rel=0.005)


def test_one_scan_gives_the_librarys_labels_and_the_extras(atlas_file, segmentation, tmp_path):
    series, out = write_dicom(phantom(0).scan, tmp_path / "series"), tmp_path / "out"
    assert (
        run("organs", "segment", atlas_file, series, "-o", out / "é.seg.nrrd", "--probabilities")
        == 0
    )
    labels = read_image(out / "é.seg.nrrd")
    assert labels.grid.matches(phantom(0).scan.grid)
    assert np.array_equal(labels.array, segmentation.labels.array)
    assert read_image(out / "é.probabilities" / "1_liver.nrrd").grid.matches(labels.grid)
    liver = table(out / "é.volumes.csv")[0]
    assert float(liver["volume_ml"]) == pytest.approx(segmentation.measurements[0].volume_ml, 1e-5)
    assert (out / "é.overlay.png").read_bytes().startswith(b"\x89PNG")


def test_a_batch_goes_on_after_a_bad_scan(atlas_file, tmp_path, capsys):
    write_image(phantom(0).scan, good := tmp_path / "in" / "b" / "ct.nii.gz")
    (tmp_path / "in" / "a").mkdir()
    (tmp_path / "in" / "a" / "ct.nii.gz").write_bytes(good.read_bytes()[:5000])
    assert run("organs", "segment", atlas_file, tmp_path / "in", "-o", tmp_path / "out") == 1
    assert "damaged" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["b_ct.nii.gz"]
    assert [row["scan"] for row in table(tmp_path / "out" / "volumes.csv")] == ["a_ct"] + [
        "b_ct"
    ] * 6


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("organs segment {atlas} {scan} -o {scan}", "one of the inputs"),
        ("organs segment {atlas} {scan} -o {here}", "one of the inputs"),
        ("organs segment {atlas} {scan} -o {here}/new/x.png", "no known ending"),
        ("organs segment {atlas} {scan} {cohort}/imagesTr -o {here}/x.nii", "Give a folder"),
        ("organs segment {atlas} {here}/none.nii -o {here}/new", "none.nii does not exist"),
        ("organs segment {atlas} {cohort}/labelsTr -o {here}/new", "not Hounsfield units"),
        ("organs segment {scan} {scan} -o {here}/x.nii", "not an atlas"),
        ("organs build {here} -o {here}/atlas", "not a cohort"),
        ("organs build {cohort} -o {here}", "is a folder"),
        ("organs build {cohort} -o {scan}/atlas", "cannot be written"),
        ("organs build {cohort} -o {cohort}/dataset.json", "one of the inputs"),
        ("organs build {cohort} -o {here}/atlas --structures lung", "no structure 'lung'"),
        ("organs validate {cohort} -o {here}/new --folds 1", "2 folds"),
        ("register {scan} {scan} -o {here}/T.txt", ".h5"),
        ("demo {here}", "other files"),
        ("info {here}/none", "no atlas file"),
    ],
)
def test_bad_input_exits_2_and_touches_nothing(
    line, cause, atlas_file, cohort_folder, scan, capsys
):
    places = {"atlas": atlas_file, "cohort": cohort_folder, "scan": scan, "here": scan.parent}
    before = files_in(scan.parent)
    assert run(*(word.format(**places) for word in line.split())) == 2
    assert cause in capsys.readouterr().err
    assert files_in(scan.parent) == before
    assert list(scan.parent.iterdir()) == [scan]


def test_validate_scores_every_scan(cohort_folder, tmp_path):
    options = (
        "--folds",
        2,
        "--atlas-size",
        1,
        "--spacing-mm",
        SPACING_MM,
        "--structures",
        "1",
        "Kidney_L",
    )
    assert run("organs", "validate", cohort_folder, "-o", tmp_path, *options) == 0
    rows = [row for row in table(tmp_path / "scores.csv") if row["structure"] == "liver"]
    assert [(r["subject"][-1], r["fold"], r["atlas_size"]) for r in rows] == [
        ("1", "1", "1"),
        ("2", "2", "1"),
        ("3", "1", "1"),
        ("4", "2", "1"),
    ]
    mean = float(table(tmp_path / "summary.csv")[0]["dice"])
    assert mean == pytest.approx(np.mean([float(row["dice"]) for row in rows]), abs=1e-5)
    assert mean > 0.9
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 5


def test_the_demo_scores_an_unseen_phantom_and_says_it_is_simulated(tmp_path):
    settings = ctatlas.OrganSettings(spacing_mm=3)
    validation, bones = ctatlas.run_demo(tmp_path / "demo", 3, settings)
    assert min(score.dice for score in bones.values()) > 0.88
    assert next(iter(validation.means().values())).dice > 0.94
    assert "Simulated data" in (tmp_path / "demo" / "report.html").read_text(encoding="utf-8")
    assert ctatlas.describe_atlas(tmp_path / "demo" / "phantom.ctatlas").members == 3


def test_only_the_first_run_announces_compiling(scan, tmp_path):
    line = [sys.executable, "-m", "ctatlas", "register", scan, scan, "-o", tmp_path / "T.h5"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    runs = [
        subprocess.run(line, env=environment, capture_output=True, check=True) for _ in range(2)
    ]
    assert [done.stderr.count(b"Compiling") for done in runs] == [1, 0]


def test_every_public_name_is_documented():
    assert "segment" in ctatlas.__all__
    assert [name for name in ctatlas.__all__ if not getattr(ctatlas, name).__doc__] == []
