"""Packages the extension, without building Slicer. It needs only Python."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SLICER, PYTHON, NUMPY = "5.12", "3.12", "2.4.6"
#: Each source folder, and where its files go among Slicer's scripted modules.
PARTS = {"ctatlas": "ctatlas/", "AbdominalAtlas": "", "TetraMeshAtlas": ""}
#: Slicer for macOS is built for Intel processors, also when it runs on Apple's.
PLATFORMS = {
    "linux": [*(f"manylinux_2_{n}_x86_64" for n in range(17, 29)), "manylinux2014_x86_64"],
    "windows": ["win_amd64"],
    "macos": ["macosx_14_0_x86_64"],
}


def files_of(part: str) -> list[str]:
    names = (path.relative_to(ROOT / part) for path in (ROOT / part).rglob("*") if path.is_file())
    return sorted(
        name.as_posix()
        for name in names
        if name.name != "CMakeLists.txt"
        and not any(piece.startswith((".", "__pycache__")) for piece in name.parts)
    )


def cmake_text(part: str) -> str:
    """The part's CMakeLists.txt, with its lists as they should be."""
    text = (ROOT / part / "CMakeLists.txt").read_text(encoding="utf-8")
    for variable in ("scripts", "resources"):
        names = (name for name in files_of(part) if name.endswith(".py") == (variable == "scripts"))
        listed = "".join(f"  {name}\n" for name in names)
        text = re.sub(rf"set\({variable}\n[^)]*\)", f"set({variable}\n{listed}  )", text)
    return text


def description() -> str:
    """The `.s4ext` file, from the top CMakeLists.txt and the catalogue entry."""
    cmake = (ROOT / "CMakeLists.txt").read_text(encoding="utf-8")
    facts = {key.lower(): text for key, text in re.findall(r'set\(EXTENSION_(\w+) "(.*)"\)', cmake)}
    entry = json.loads((ROOT / "Resources" / "CTAtlas.json").read_text(encoding="utf-8"))
    facts |= {"scm": "git", "scmurl": entry["scm_url"], "scmrevision": version()}
    facts |= {"category": entry["category"], "enabled": "1"}
    return "".join(f"{key} {text}\n" for key, text in facts.items())


def version() -> str:
    source = (ROOT / "ctatlas" / "__init__.py").read_text(encoding="utf-8")
    return str(re.findall(r'__version__ = "(.*)"', source)[0])


def requirements(system: str) -> list[str]:
    # pip judges markers by this machine, so it would leave out what tqdm needs on Windows.
    extra = ["colorama"] if system == "windows" else []
    return ["-r", str(ROOT / "ctatlas/scene/requirements.txt"), f"numpy<={NUMPY}", *extra]


def _download(system: str, folder: Path) -> None:
    """Unpack the child's packages for a system, so that its user needs no pip."""
    subprocess.run(
        [
            *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"),
            *("--only-binary=:all:", f"--python-version={PYTHON}", f"--target={folder}"),
            *(f"--platform={tag}" for tag in PLATFORMS[system]),
            *requirements(system),
        ],
        check=True,
    )


def write_archive(system: str, out: Path, revision: str = "", *, packages: bool = False) -> Path:
    """Write the zip for the extension manager's "Install from file" into the folder `out`."""
    name = f"CTAtlas-{version()}-{system}" + f"-{revision}" * (system == "macos")
    name += "-offline" * packages
    top = name + f"/Slicer.app/Contents/Extensions-{revision}/CTAtlas" * (system == "macos")
    modules, share = (
        f"{top}/lib/Slicer-{SLICER}/qt-scripted-modules",
        f"{top}/share/Slicer-{SLICER}",
    )
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        files = {
            f"{modules}/{home}{file}": ROOT / part / file
            for part, home in PARTS.items()
            for file in files_of(part)
        }
        for path in (ROOT / "LICENSE.txt", *sorted(ROOT.glob("Resources/Batch/*.py"))):
            files[f"{share}/CTAtlas/{path.name}"] = path
        if packages:
            folder = Path(scratch) / "CTAtlasPackages"
            _download(system, folder)
            found = sorted(path for path in folder.rglob("*") if path.is_file())
            files |= {f"{modules}/{p.relative_to(scratch).as_posix()}": p for p in found}
        draft = Path(scratch) / f"{name}.zip"
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.mkdir(name)
            archive.writestr(f"{share}/CTAtlas.s4ext", description())
            for entry, path in files.items():
                archive.write(path, entry)
        return draft.replace(out / draft.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("lists", help="bring the file lists in the CMakeLists.txt up to date")
    option = commands.add_parser(
        "archive", help='write archives for "Install from file"'
    ).add_argument
    option("--system", choices=PLATFORMS, nargs="+", help="default: all; macOS needs --revision")
    option("--revision", default="", help="of Slicer for macOS, as Help > About shows it")
    option("--with-packages", action="store_true", help="for machines that cannot run pip")
    option("-o", "--output", type=Path, default=ROOT / "dist", help="default: dist")
    given = parser.parse_args()
    if given.command == "lists":
        for part in PARTS:
            (ROOT / part / "CMakeLists.txt").write_bytes(cmake_text(part).encode())
        return
    systems = given.system or [name for name in PLATFORMS if name != "macos" or given.revision]
    if "macos" in systems and not given.revision.isdigit():
        parser.error("macOS needs --revision: the number after the r in Slicer's Help > About")
    for system in systems:
        try:
            print(write_archive(system, given.output, given.revision, packages=given.with_packages))
        except subprocess.CalledProcessError:
            sys.exit(f"pip could not get the packages for {system}. Its messages are above.")


if __name__ == "__main__":
    main()
