"""How kernels are compiled: once, cached on disk, and free of the GIL."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])


class _FirstCompilation(event.Listener):
    """Explains the wait when a kernel is not in the cache."""

    told = False

    def on_start(self, started: Any) -> None:
        if not self.told and started.data["dispatcher"].py_func.__module__.startswith("ctatlas."):
            self.told = True
            logging.getLogger(__name__).info(
                "Compiling for this computer. It takes up to half a minute, and only once."
            )

    def on_end(self, _ended: Any) -> None:
        pass


event.register("numba:compile", _FirstCompilation())


def kernel(function: Function) -> Function:
    """Compile a function with numba. Division by zero is not checked, so that loops vectorise."""
    options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    return cast(Function, numba.njit(**options)(function))


def inlined(function: Function) -> Function:
    """Compile a small helper into the kernels that call it."""
    options = {"forceinline": True, "error_model": "numpy", "fastmath": {"contract"}}
    return cast(Function, numba.njit(no_cpython_wrapper=True, **options)(function))
