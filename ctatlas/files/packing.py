"""Compressed voxel data. ITK ignores checksums, and returns a damaged file as an image."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_CHUNK = 1 << 18
_LONGEST_HEADER = 1 << 22
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS

_PACKED = re.compile(rb"^(encoding: *gz|CompressedData *= *True)", re.MULTILINE | re.IGNORECASE)
_DATA_FILE = re.compile(rb"^(?:data ?file:|ElementDataFile *=) *(.+?)\s*$", re.MULTILINE)
_NRRD_END = re.compile(rb"\n\r?\n|\Z")
_METAIMAGE_END = re.compile(rb"^ElementDataFile.*\n|\Z", re.MULTILINE)


def _packed_data(path: Path) -> tuple[Path, int] | None:
    """The file and the offset at which an image's compressed stream starts, if it has one."""
    with path.open("rb") as file:
        head = file.read(_LONGEST_HEADER)
    end = (_NRRD_END if head.startswith(b"NRRD") else _METAIMAGE_END).search(head)
    header = head[: end.end()] if end else head
    if not _PACKED.search(header):
        return None
    detached = _DATA_FILE.search(header)
    if detached and detached[1].upper() != b"LOCAL":
        return path.parent / os.fsdecode(detached[1]), 0
    return path, len(header)


def unpacked(file: BinaryIO) -> Iterator[bytes]:
    """The stream in pieces of bounded size. Raises `zlib.error` or `EOFError` if it is damaged."""
    stream = zlib.decompressobj(_ZLIB_OR_GZIP)
    while data := (stream.unused_data if stream.eof else stream.unconsumed_tail) or file.read(
        _CHUNK
    ):
        if stream.eof:
            # Gzip data may come in several pieces.
            if not data.startswith(b"\x1f"):
                break
            stream = zlib.decompressobj(_ZLIB_OR_GZIP)
        yield stream.decompress(data, 8 * _CHUNK)
    yield stream.flush()
    if not stream.eof:
        raise EOFError("the compressed data ends too soon")


def check_packed(path: Path, expected_bytes: int) -> None:
    """Raise if a NRRD or MetaImage file's compressed data is damaged or too short."""
    if packed := _packed_data(path):
        with packed[0].open("rb") as file:
            file.seek(packed[1])
            if sum(map(len, unpacked(file))) < expected_bytes:
                raise EOFError("it holds fewer voxels than its header says")
