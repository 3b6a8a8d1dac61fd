"""Checks compressed voxel data. ITK ignores checksums, and returns a damaged file as an image."""

from __future__ import annotations

import re
import zlib
from pathlib import Path

_CHUNK = 1 << 18
_LONGEST_HEADER = 1 << 22
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS

_PACKED = re.compile(rb"^(encoding: *gz|CompressedData *= *True)", re.MULTILINE | re.IGNORECASE)
_DATA_FILE = re.compile(rb"^(?:data ?file:|ElementDataFile *=) *(.+?)\s*$", re.MULTILINE)
_NRRD_END = re.compile(rb"\n\r?\n|\Z")
_METAIMAGE_END = re.compile(rb"^ElementDataFile.*\n|\Z", re.MULTILINE)


def _packed_data(path: Path) -> tuple[Path, int] | None:
    """The file and the offset at which an image's compressed stream starts, if it has one."""
    if ".nii" in path.name.lower()[-7:]:
        return (path, 0) if path.suffix.lower() == ".gz" else None
    with path.open("rb") as file:
        head = file.read(_LONGEST_HEADER)
    end = (_NRRD_END if head.startswith(b"NRRD") else _METAIMAGE_END).search(head)
    header = head[: end.end()] if end else head
    if not _PACKED.search(header):
        return None
    detached = _DATA_FILE.search(header)
    if detached and detached[1].upper() != b"LOCAL":
        return path.parent / detached[1].decode(errors="surrogateescape"), 0
    return path, len(header)


def unpacked_size(path: Path) -> int:
    """The bytes in an image's compressed stream, or in the file if there is none.

    Raises `zlib.error` or `EOFError` if the stream is damaged.
    """
    packed = _packed_data(path)
    if packed is None:
        return path.stat().st_size
    size, stream = 0, zlib.decompressobj(_ZLIB_OR_GZIP)
    with packed[0].open("rb") as file:
        file.seek(packed[1])
        while data := stream.unused_data or file.read(_CHUNK):
            if stream.eof:
                # Gzip data may come in several pieces.
                if not data.startswith(b"\x1f"):
                    break
                stream = zlib.decompressobj(_ZLIB_OR_GZIP)
            size += len(stream.decompress(data))
    if not stream.eof:
        raise EOFError("the compressed data ends too soon")
    return size
