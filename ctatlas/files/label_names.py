"""Files that name structures: `dataset.json` and alias tables."""

from __future__ import annotations

from pathlib import Path

from ctatlas.files.labels import LabelNames
from ctatlas.files.tables import read_json, read_table
from ctatlas.model.errors import InputError
from ctatlas.model.naming import NO_ALIASES, Aliases
from ctatlas.model.structure import name_words, structure_key

_ALIAS_COLUMNS = {
    "alias": ("alias", "aliases", "local", "local name"),
    "structure": ("structure", "standard", "standard name", "tg263", "tg 263"),
}
_LEFT_OUT = ("", "-", "ignore")


def _clean(text: str) -> str:
    name = " ".join(text.split())
    if not name or not name.isprintable():
        raise ValueError(f"{text!r} is not a name")
    return name


def _whole(value: str | float) -> int:
    if isinstance(value, bool) or not float(value).is_integer() or float(value) < 0:
        raise ValueError(f"{value!r} is not a label value")
    return int(float(value))


def read_label_names(path: Path) -> LabelNames:
    """The `labels` of a `dataset.json`: value to name (Decathlon) or name to values (nnU-Net)."""
    try:
        labels = read_json(path)["labels"]
        by_value = all(key.strip().isdigit() for key in labels)
        names: dict[str, tuple[int, ...]] = {}
        for key, entry in labels.items():
            text, values = (entry, key) if by_value else (key, entry)
            listed = map(_whole, values if isinstance(values, list) else [values])
            names[_clean(text)] = names.get(_clean(text), ()) + tuple(filter(None, listed))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} does not name the label values ({error!r}). It must be JSON such as "
            '{"labels": {"1": "liver", "2": "spleen"}}.'
        ) from error
    in_order = sorted(names.items(), key=lambda item: item[1])
    return {name: values for name, values in in_order if values and name != "ignore"}


def names_beside(labels: Path) -> Path | None:
    """The `dataset.json` beside a label map, or beside the `labelsTr` that it is in."""
    home = labels.absolute().parent
    path = (home.parent if home.name in ("labelsTr", "labelsTs") else home) / "dataset.json"
    return path if path.is_file() else None


def read_aliases(path: str | Path | None) -> Aliases:
    """A table of `alias` and `structure`. An alias with no structure is to be left out."""
    if path is None:
        return NO_ALIASES
    rows: dict[str, tuple[str, str]] = {}
    for line, row in read_table(Path(path), _ALIAS_COLUMNS, tuple(_ALIAS_COLUMNS)).items():
        alias, structure = (" ".join(row.get(column, "").split()) for column in _ALIAS_COLUMNS)
        if not alias:
            continue
        if not (alias + structure).isprintable():
            raise InputError(f"{path}, line {line}: a name has a control character. Type it again.")
        structure = "" if structure.casefold() in _LEFT_OUT else structure
        earlier = rows.setdefault("".join(name_words(alias)), (alias, structure))[1]
        if structure_key(earlier) != structure_key(structure):
            raise InputError(
                f"{path}, line {line}: {alias} already stands for {earlier or 'nothing'}. "
                "Remove one of the two rows."
            )
    return Aliases(tuple(rows.values()))
