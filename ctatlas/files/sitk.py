"""SimpleITK, imported at first use. At once, it would take half of the time to open a panel."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    return getattr(importlib.import_module("SimpleITK"), name)
