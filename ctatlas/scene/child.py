"""The script that the child process starts with.

Its orders come in a file, because Slicer's launcher would take some arguments for itself and puts
its own folders first in `PYTHONPATH`.
"""

import json
import runpy
import sys
from pathlib import Path

#: Left beside the orders by a child that did not crash. The exit status cannot show that: Python
#: and the launcher both give 1 for a crash, and so does the command when only some scans failed.
ENDED = "ended"

if __name__ == "__main__":
    file = Path(sys.argv[1])
    orders = json.loads(file.read_text(encoding="utf-8"))
    sys.path[:1], sys.argv[1:] = orders["path"], orders["arguments"]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)  # type: ignore[union-attr]
    try:
        runpy.run_module(orders["module"], run_name="__main__", alter_sys=True)
    except SystemExit:
        file.with_name(ENDED).touch()
        raise
