"""A zip of JSON, NRRD and NPY entries: the container of atlas files."""

from __future__ import annotations

import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ctatlas.files.atomic import replacing
from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array, Grid
from ctatlas.model.volume import Volume

MANIFEST = "atlas.json"

_NRRD_TYPES = {"|u1": "uint8", "<i2": "int16", "<f4": "float"}


def _nrrd_header(grid: Grid, dtype: str, components: list[int]) -> bytes:
    def vector(values: Array) -> str:
        return f"({','.join(map(repr, values.tolist()))})"

    fields = {
        "type": _NRRD_TYPES[dtype],
        "dimension": 3 + len(components),
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, [*components, *grid.size])),
        "space directions": "none " * len(components) + " ".join(map(vector, grid.axes_mm.T)),
        "kinds": "vector " * len(components) + "domain domain domain",
        "endian": "little",
        "encoding": "raw",
        "space origin": vector(grid.origin_lps),
    }
    return "".join(["NRRD0004\n", *(f"{k}: {v}\n" for k, v in fields.items()), "\n"]).encode()


class Writer:
    """Each method stores an entry and returns what the manifest needs to find it again."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def add(self, name: str, data: bytes) -> None:
        # A bare ZipInfo has a fixed date, so the same atlas is the same bytes.
        entry = zipfile.ZipInfo(name)
        entry.external_attr = 0o644 << 16
        self._archive.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)

    def volume(self, name: str, volume: Volume) -> dict[str, Any]:
        array, grid = volume.array, volume.grid
        header = _nrrd_header(grid, array.dtype.str, list(array.shape[3:]))
        self.add(f"{name}.nrrd", header + array.tobytes())
        return {
            "file": f"{name}.nrrd",
            "type": array.dtype.str,
            "shape": array.shape,
            "index_to_lps": grid.index_to_lps.tolist(),
        }

    def array(self, name: str, array: Array) -> str:
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        self.add(f"{name}.npy", buffer.getvalue())
        return f"{name}.npy"

    def manifest(self, content: dict[str, Any]) -> None:
        self.add(MANIFEST, json.dumps(content, ensure_ascii=False).encode())


class Reader:
    """Reads entries into memory. Nothing is unpacked to disk, and nothing is run."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.manifest: dict[str, Any] = json.loads(archive.read(MANIFEST))

    def checked(self, kind: str, newest_version: int, maker: str) -> dict[str, Any]:
        """The manifest, if the file is of this kind and not from a later CTAtlas."""
        path, version = self._archive.filename, self.manifest["format_version"]
        if self.manifest["kind"] != kind:
            wanted = kind.removeprefix("ctatlas ")
            raise InputError(f"{path} is not the {wanted} that is needed. Make one with `{maker}`.")
        if version > newest_version:
            raise InputError(
                f"{path} has format {version}, and this CTAtlas reads up to {newest_version}. "
                "Update CTAtlas."
            )
        return self.manifest

    def volume(self, entry: dict[str, Any]) -> Volume:
        shape = entry["shape"]
        grid = Grid(tuple(shape[2::-1]), np.array(entry["index_to_lps"], float).reshape(4, 4))
        header = _nrrd_header(grid, entry["type"], shape[3:])
        size = len(header) + math.prod(shape) * np.dtype(entry["type"]).itemsize
        if min(shape) < 1 or self._archive.getinfo(entry["file"]).file_size != size:
            raise ValueError(f"{entry['file']} has the wrong size")
        data = np.frombuffer(self._archive.read(entry["file"]), entry["type"], offset=len(header))
        return Volume(data.reshape(shape).copy(), grid)

    def array(self, name: str) -> Array:
        return np.asarray(np.load(io.BytesIO(self._archive.read(name)), allow_pickle=False))


@contextmanager
def writing_archive(path: Path) -> Iterator[Writer]:
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        yield Writer(archive)


@contextmanager
def reading_archive(path: Path) -> Iterator[Reader]:
    """Whatever is found missing or malformed inside the block refuses the file."""
    if not path.is_file():
        raise InputError(f"There is no atlas file {path}. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            yield Reader(archive)
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
    ) as error:
        raise InputError(
            f"{path} is not an atlas or is damaged ({error}). Copy it or build it again."
        ) from error
