"""Times each export of a project's run against copying the dense checkpoint. Both end synced to the disk."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from espalier_cli import PROGRAM, run_cli_json

FORMATS = ["dense", "compressed-tensors", "gptq", "gguf", "packed"]
REJECTED_EXIT_CODE = 2


def measure(command, out, repeats):
    """The medians of seconds, CPU seconds and peak resident MB, or None if the command is rejected."""
    measurements = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        measurements.append((time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3))
        shutil.rmtree(out, ignore_errors=True)
        if os.waitstatus_to_exitcode(status) == REJECTED_EXIT_CODE:
            return None
        if status != 0:
            raise SystemExit(f"{command} failed")
    return [median(column) for column in zip(*measurements, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="its newest run is exported, into a directory beside it")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.project.parent) as directory:
        dense, out = Path(directory, "dense"), Path(directory, "out")
        size = run_cli_json("export", arguments.project, "--format", "dense", "--out", dense)["bytes"]
        copy_command = ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*', dense, out]
        copy = measure(copy_command, out, arguments.repeats)
        start = measure([PROGRAM, "--version"], out, arguments.repeats)
        print(f"Copying {size / 1e6:.0f} MB takes {copy[0]:.2f} s, and {copy[1]:.2f} s of CPU.")
        print(f"Starting the program takes {start[0]:.2f} s and {start[2]:.0f} MB, which are subtracted below.\n")
        print("| format | seconds | ratio to copy | CPU seconds | resident MB |\n|---|---|---|---|---|")
        for name in FORMATS:
            export_command = [PROGRAM, "export", arguments.project, "--format", name, "--out", out]
            if total := measure(export_command, out, arguments.repeats):
                seconds, cpu, memory = (metric - base for metric, base in zip(total, start, strict=True))
                print(f"| {name} | {seconds:.2f} | {seconds / copy[0]:.2f} | {cpu:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
