"""Compares `espalier-cli estimate` with the measured run. The arguments are MODEL and the options of compress.

The run is not evaluated, as the reported remaining time covers only its blocks.
"""

import contextlib
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from espalier_cli import PROGRAM, run_cli_json

PROGRESS_PATTERN = re.compile(r"%  block (?!1 )\d+ of .*\((\d+) (s|min) left\)")


def read_remaining_times(*arguments):
    """Runs the command on a pty, for frequent progress output. Yields each remaining time after the first block."""
    master_fd, slave_fd = os.openpty()
    with subprocess.Popen([PROGRAM, *arguments], stdout=subprocess.DEVNULL, stderr=slave_fd) as process:
        os.close(slave_fd)
        with contextlib.suppress(OSError):  # A terminal's end of file.
            while output := os.read(master_fd, 4096).decode(errors="replace"):
                if found := PROGRESS_PATTERN.search(output):
                    yield time.monotonic(), int(found[1]) * (60 if found[2] == "min" else 1)
    if process.returncode != 0:
        raise SystemExit(output)


def main():
    options = [*sys.argv[1:], "--eval-count", "0"]
    estimated = run_cli_json("estimate", *options)
    with tempfile.TemporaryDirectory() as directory:
        start = time.monotonic()
        reports = list(read_remaining_times("compress", *options, "--project", Path(directory, "study.h5")))
        end = time.monotonic()
        disk_bytes = sum(file.stat().st_size for file in Path(directory).rglob("*.h5"))
    first_shown, estimated["seconds_left"] = reports[0]
    metrics = {
        "seconds": end - start,
        "seconds_left": end - first_shown,
        "memory_bytes": 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
        "disk_bytes": disk_bytes,
    }
    for key, measured in metrics.items():
        print(
            f"{key:14}{estimated[key]:14,.0f} estimated{measured:16,.0f} measured{estimated[key] / measured - 1:+8.0%}"
        )


if __name__ == "__main__":
    main()
