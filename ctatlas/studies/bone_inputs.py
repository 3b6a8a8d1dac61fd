"""Pairs scans with the files that belong to them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ctatlas.files.images import images_in, stem, visible
from ctatlas.model.errors import InputError
from ctatlas.studies.batches import scan_names


def _by_name(folder: Path, endings: Sequence[str]) -> dict[str, Path]:
    paths = visible(folder)
    if endings:
        return {p.name.removesuffix(e): p for p in paths for e in endings if p.name.endswith(e)}
    return {stem(path): path for path in images_in(folder) + [p for p in paths if p.is_dir()]}


def named_like(
    scans: Sequence[Path], given: str | Path | None, what: str, endings: Sequence[str] = ()
) -> dict[Path, Path]:
    """For each scan that has them, the labels of its name in the folder `given`.

    With `endings` such files are sought in place of labels. For a single scan, `given` may be the
    thing itself. Scans that share a name, as `ct` does, go by `FOLDER_ct`.
    """
    if given is None:
        return {}
    if not Path(given).exists():
        raise InputError(f"{given} does not exist. Check the path of the {what}.")
    by_name = _by_name(Path(given), endings) if Path(given).is_dir() else {}
    names = zip(scans, scan_names(scans), strict=True)
    found = {scan: by_name[name] for scan, name in names if name in by_name}
    if not found and len(scans) > 1:
        raise InputError(f"{given} has no {what} named like the scans. Give a folder that has.")
    return found or {scans[0]: Path(given)}
