"""Progress bars and tables on the terminal."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ctatlas.jobs.progress import SILENT, Progress

_BAR = "{desc:<24} {percentage:3.0f}% |{bar}| {elapsed} gone, {remaining} left"
#: Seconds between updates, on a terminal and in a log file.
_INTERVAL = {True: 0.1, False: 5.0}


@contextmanager
def progress_bar(*, quiet: bool) -> Iterator[Progress]:
    """Show the progress, and the library's notices, on standard error."""
    if quiet:
        yield SILENT
        return
    from tqdm import tqdm  # noqa: PLC0415 - keeps `--help` quick

    class Notices(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tqdm.write(record.getMessage(), sys.stderr)

    logger, notices = logging.getLogger("ctatlas"), Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    interval = _INTERVAL[sys.stderr.isatty()]
    options = {"mininterval": interval, "delay": interval, "miniters": 0, "smoothing": 0}
    with tqdm(total=1, bar_format=_BAR, leave=False, **options) as bar:

        def show(fraction: float, activity: str) -> None:
            bar.set_description_str(activity, refresh=False)
            bar.update(max(min(fraction, 0.999) - bar.n, 0))

        try:
            yield Progress(show)
        finally:
            logger.removeHandler(notices)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """The first column is set to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for name, *cells in (header, *rows):
        rest = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        print("  ".join([name.ljust(widths[0]), *rest]).rstrip())
