"""How kernels are compiled: once, cached on disk, and free of the GIL."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile a function with numba. Division by zero is not checked, so that loops vectorise."""
    options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    return cast(Function, numba.njit(**options)(function))


def inlined(function: Function) -> Function:
    """Compile a small helper into the kernels that call it."""
    options = {"forceinline": True, "error_model": "numpy", "fastmath": {"contract"}}
    return cast(Function, numba.njit(no_cpython_wrapper=True, **options)(function))
