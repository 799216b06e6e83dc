"""Compresses, evaluates and exports random weights of Llama-2-7B's shape, and prints each command's peak memory.

Mapped pages count as resident. DIRECTORY needs 1.1 GB per block, and keeps the project for inspection in the GUI.
"""

import argparse
import os
import subprocess
import time
from pathlib import Path

from espalier_cli import PROGRAM, get_text_path
from random_llama import save_random_llama


def measure(*arguments):
    start = time.perf_counter()
    # GNU time forks from a small process. A child of this one would inherit its peak.
    command = ["time", "--format=%M", PROGRAM, *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    gigabytes = int(result.stderr.split()[-1]) * 1024 / 1e9
    print(f"| {arguments[0]} | {time.perf_counter() - start:.0f} | {gigabytes:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--blocks", type=int, default=32)
    arguments = parser.parse_args()

    model, project = arguments.directory / "model", arguments.directory / "study.h5"
    save_random_llama(model, arguments.blocks)
    os.sync()
    print("| command | seconds | peak resident GB |\n|---|---|---|")
    calibration = ["--calibration", get_text_path("c4_en_sample.jsonl"), "--samples", 2, "--length", 128]
    measure("compress", model, "--project", project, "--method", "sparsegpt", *calibration, "--eval-count", 0)
    measure("evaluate", project, "--length", 128, "--eval-count", 1)
    measure("export", project, "--out", arguments.directory / "dense")


if __name__ == "__main__":
    main()
