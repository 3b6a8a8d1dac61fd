"""Outputs appear whole or not at all."""

from __future__ import annotations

import os
import platform
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ctatlas.model.errors import InputError

_DAY_SECONDS = 86_400


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def check_ending(path: Path, ending: str) -> None:
    if not path.name.endswith(ending):
        raise InputError(f"{path} does not end in {ending}, the format of this output. Rename it.")


def check_output(path: Path, inputs: Iterable[Path] = (), *, folder: bool = False) -> None:
    """Refuse, before any work is done, an output that cannot be written or is an input."""
    if path.exists() and path.is_dir() != folder:
        found, wanted = ("a file", "a folder") if folder else ("a folder", "a file")
        raise InputError(f"{path} is {found}, but the output is {wanted}. Choose another name.")
    if path.exists() and not folder and any(p.exists() and path.samefile(p) for p in inputs):
        raise InputError(f"{path} is one of the inputs. Choose another name for the output.")
    home = _nearest_existing(path if folder else path.parent)
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise InputError(f"{path} cannot be written inside {home}. Choose another place.")


def _scratch_prefix() -> str:
    return f".ctatlas-{zlib.crc32(platform.node().encode()):08x}-"


def _abandoned(scratch: Path) -> bool:
    """Whether the process that made it was killed. Windows and other computers cannot be asked."""
    if os.name == "posix" and scratch.name.startswith(_scratch_prefix()):
        try:
            os.kill(int(scratch.name.split("-")[2]), 0)
        except ProcessLookupError:
            return True
    return time.time() - scratch.stat().st_mtime > _DAY_SECONDS


def _scratch_in(home: Path) -> tempfile.TemporaryDirectory[str]:
    for earlier in home.glob(".ctatlas-????????-*-*"):
        with suppress(OSError, ValueError):
            if _abandoned(earlier):
                shutil.rmtree(earlier)
    return tempfile.TemporaryDirectory(prefix=f"{_scratch_prefix()}{os.getpid()}-", dir=home)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` if the block ends without an error."""
    try:
        with _scratch_in(_nearest_existing(folder)) as name:
            yield Path(name)
            for file in sorted(path for path in Path(name).rglob("*") if path.is_file()):
                target = folder / file.relative_to(name)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: {error.strerror or error}. "
            "Check the free space and permissions there, or choose another place."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file of the same name that becomes `path` if the block ends without an error."""
    with staged(path.parent) as scratch:
        yield scratch / path.name
