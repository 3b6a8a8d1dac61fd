"""Keeps numpy's linear algebra from starting threads of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def serial_algebra() -> Iterator[None]:
    """Limit BLAS to one thread. More would compete with ours, and change the rounding."""
    with threadpool_limits(1, user_api="blas"):
        yield
