"""The modules as a user gets them: from the archive, from a checkout, and in batch scripts."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import package
import pytest
import slicer

ROOT = package.ROOT

IN_A_NEW_SLICER = """
import sys
from pathlib import Path
from desktop import application

home, cache, *folders = map(Path, sys.argv[1:])
application.start(home, cache)
sys.path[:0] = map(str, folders)
names = ("AbdominalAtlas", "TetraMeshAtlas")
modules = [__import__(name) for name in names]
print(sys.modules["ctatlas"].__file__)
for name in names:
    assert application.open_module(name).panel.ui.sampleButton.enabled
assert "SimpleITK" not in sys.modules, "it must slow neither Slicer's start nor a panel's"
"""
SELF_TESTS = """
from ctatlas.scene import samples

samples.OPTIONS = {"subjects": 3, "spacing_mm": 4}
for name, module in zip(names, modules):
    getattr(module, name + "Test")().runTest()
assert not {"numba", "jinja2"} & set(sys.modules), "Slicer does not have these"
"""


def new_slicer(source, tmp_path, cache, *folders):
    ran = subprocess.run(
        [sys.executable, "-c", source, tmp_path / "other home", cache, *folders],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "Testing")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_both_modules_pass_their_self_tests_from_the_unpacked_archive(tmp_path, cache_folder):
    with zipfile.ZipFile(package.write_archive("linux", tmp_path)) as archive:
        archive.extractall(tmp_path / "Erweiterungen é")
    (modules,) = tmp_path.glob("*/*/lib/Slicer-5.12/qt-scripted-modules")
    # The same sources give the same kernels, so those that are compiled already can be lent.
    for name in package.files_of("ctatlas"):
        shutil.copystat(ROOT / "ctatlas" / name, modules / "ctatlas" / name)
    for compiled in (ROOT / "ctatlas").rglob("*.nb[ic]"):
        (modules / compiled.parent.relative_to(ROOT)).mkdir(exist_ok=True)
        shutil.copy(compiled, modules / compiled.relative_to(ROOT))
    said = new_slicer(IN_A_NEW_SLICER + SELF_TESTS, tmp_path, cache_folder, modules)
    assert said.startswith(str(modules))
    assert said.count("have their true volumes") == 2


def test_the_modules_find_the_library_in_a_checkout(tmp_path):
    for part in package.PARTS:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / part, tmp_path / "checkout" / part, ignore=ignored)
    folders = [tmp_path / "checkout" / name for name in ("AbdominalAtlas", "TetraMeshAtlas")]
    assert new_slicer(IN_A_NEW_SLICER, tmp_path, tmp_path, *folders).startswith(str(tmp_path))


@pytest.fixture
def script(monkeypatch, user):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        slicer.app._status = None
        runpy.run_path(str(ROOT / "Resources" / "Batch" / name), run_name="__main__")
        assert not user.dialogs
        return slicer.app._status

    return run


def test_the_organ_script_goes_on_after_a_bad_scan(script, atlas_file, cohort_folder, tmp_path):
    (tmp_path / "bad.nrrd").write_text("not a scan")
    scans = tmp_path / "bad.nrrd", cohort_folder / "imagesTr" / "phantom_1.nii.gz"
    assert script("segment_organs.py", atlas_file, tmp_path / "out", *scans) == 1
    assert (tmp_path / "out" / "phantom_1.seg.nrrd").is_file()


def test_the_bone_script_exits_with_a_true_status(script, bone_folder, tmp_path, capsys):
    scan = bone_folder / "scans" / "p2.nrrd"
    assert script("fit_bones.py", bone_folder / "atlas", tmp_path / "out", scan) == 0
    assert Path(tmp_path / "out" / "p2.vtu").is_file()
    assert script("fit_bones.py", tmp_path / "lost.ctatlas", tmp_path / "out", scan) == 2
    assert "lost.ctatlas" in capsys.readouterr().err
    assert script("fit_bones.py", "too few") == 2


def test_a_script_exits_slicer_even_without_the_extension(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "AbdominalAtlas", None)
    with pytest.raises(ImportError):
        script("segment_organs.py")
    assert slicer.app._status == 3
