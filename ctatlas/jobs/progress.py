"""How long-running functions report their progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ctatlas.jobs.threads import WORKERS, thread_map

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Progress:
    """Calls `listener(fraction, activity)`, with the fraction of the whole job that is done.

    The listener is called in the thread that started the job, and cancels the job by raising.
    """

    listener: Callable[[float, str], None] | None = None
    start: float = 0.0
    stop: float = 1.0

    def report(self, fraction: float, activity: str) -> None:
        if self.listener:
            self.listener(self.start + fraction * (self.stop - self.start), activity)

    def split(self, *shares: float) -> list[Progress]:
        """One `Progress` for each stage, whose expected times are in the given proportions."""
        parts, start = [], self.start
        for share in shares:
            stop = start + (self.stop - self.start) * share / sum(shares)
            parts.append(Progress(self.listener, start, stop))
            start = stop
        return parts

    def over(self, items: Iterable[Item], count: int, activity: str) -> Iterator[Item]:
        """Yield the items, and report as each one is finished."""
        self.report(0, activity)
        for done, item in enumerate(items, 1):
            yield item
            self.report(done / count, activity)

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], activity: str
    ) -> list[Result]:
        """Apply the function to each item, on all threads."""
        return list(self.over(thread_map(function, items), len(items), activity))

    def spread(
        self, function: Callable[[Item], Result], items: Sequence[Item], activity: str
    ) -> list[Result]:
        """Like `map`, but on a cluster if one is in use. Keep what the function refers to small."""
        mapper = WORKERS.get() or thread_map
        return list(self.over(mapper(function, items), len(items), activity))

    def each(
        self, job: Callable[[Item, Progress], Result], items: Sequence[Item], activity: str
    ) -> list[Result]:
        """Do a whole job for each item: in turn, unless workers are in use."""
        if WORKERS.get() and len(items) > 1:
            return self.spread(lambda item: job(item, SILENT), items, activity)
        parts = self.split(*[1] * len(items))
        return [job(item, part) for item, part in zip(items, parts, strict=True)]


SILENT = Progress()
