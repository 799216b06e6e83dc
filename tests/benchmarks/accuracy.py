"""Compares `refined` with the papers' methods on the same tokens, and prints a Markdown table."""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import mean

from espalier_cli import RECIPES, add_common_arguments, compress, run_cli_json


def measure(arguments, directory, method, recipe):
    """The mean perplexity and KL over the seeds, and the size of the packed export."""
    project = directory / "study.h5"
    runs = [compress(arguments, project, method, recipe, "--seed", seed) for seed in arguments.seeds]
    size = run_cli_json("export", project, "--format", "packed", "--out", directory / "packed")["bytes"]
    for used in [directory / "packed", *(directory / "study.runs" / run["run"] for run in runs)]:
        shutil.rmtree(used)
    return mean(run["perplexity"] for run in runs), mean(run["kl"] for run in runs), size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser, list(RECIPES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    arguments = parser.parse_args()

    print("| recipe | the paper's: perplexity, KL, packed MB | refined | KL reduction |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for recipe in arguments.recipes:
            paper, refined = (
                measure(arguments, Path(directory), name, recipe) for name in [RECIPES[recipe][1], "refined"]
            )
            cells = [f"{perplexity:.2f}, {kl:.4f}, {size / 1e6:.1f}" for perplexity, kl, size in [paper, refined]]
            print(f"| {recipe} | {' | '.join(cells)} | {1 - refined[1] / paper[1]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
