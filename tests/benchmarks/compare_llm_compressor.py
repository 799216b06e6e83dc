"""Times Espalier and llm-compressor on the CPU, one after the other on the same tokens, and prints a Markdown table.

The peer runs in each data type given, and its fastest counts. Exits with 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from espalier_cli import (
    RECIPES,
    add_common_arguments,
    compress,
    get_data_options,
    get_text_path,
    measure_seconds,
    run_cli_json,
)

MIN_SPEEDUP = 3
MIN_SWEEP_SPEEDUP = 2.5
SWEEP = ["30%", "40%", "50%", "60%", "70%"]
MAX_PERPLEXITY_RATIO = 1.03
MAX_REFINED_TIME_RATIOS = {"first": 1.7, "later": 1.2}


def save_first_blocks(arguments, directory):
    AutoModelForCausalLM.from_pretrained(arguments.model, num_hidden_layers=arguments.blocks).save_pretrained(directory)
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(directory)
    return directory


def save_tokens(arguments, project, run, path):
    tokenizer = AutoTokenizer.from_pretrained(arguments.model).backend_tokenizer
    ids = tokenizer.encode(get_text_path("wiki.test.joined.txt").read_text(encoding="utf-8")).ids
    evaluation = np.reshape(ids[: arguments.windows * arguments.length], (-1, arguments.length))
    with h5py.File(project) as project_file:
        np.savez(path, calibration=project_file["runs"][run["run"]]["calibration_tokens"][:], evaluation=evaluation)


def run_peer(arguments, recipe, dtype, tokens):
    command = [
        arguments.peer_python,
        Path(__file__).with_name("llm_compressor_run.py"),
        arguments.model,
        recipe,
        dtype,
        tokens,
    ]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tokens.parent)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1]) | {"dtype": dtype}


def compute_matmul_utilization(arguments, run):
    """Counts one forward pass and half of each Hessian, and excludes Cholesky factorizations and OBS updates.

    Nothing needs the last layer's output, so a run skips it.
    """
    columns = [layer["columns"] for layer in run["layers"]]
    hidden_size, intermediate_size = min(columns), max(columns)
    per_token = sum(layer["rows"] * layer["columns"] for layer in run["layers"][:-1])
    per_token += run["block_count"] * (arguments.length * hidden_size + (3 * hidden_size**2 + intermediate_size**2) / 2)
    square = torch.randn(2048, 2048).to(torch.bfloat16 if "bf16" in run["device"] else torch.float32)
    rate = len(square) ** 3 / min(measure_seconds(torch.mm, square, square) for _ in range(30))
    return per_token * arguments.samples * arguments.length / run["seconds"]["compress"] / rate


def print_row(label, run, peer):
    seconds = run["seconds"]["compress"]
    print(
        f"| {label} | {seconds:.1f} s, {run['perplexity']:.2f} | {peer['seconds']:.1f} s, {peer['perplexity']:.2f} "
        f"({peer['dtype']}) | {peer['seconds'] / seconds:.1f}x |",
        flush=True,
    )


def compare(arguments, directory, recipe):
    """Yields whether each target is met."""
    project, method = directory / "study.h5", RECIPES[recipe][1]
    ours = compress(arguments, project, method, recipe, "--device", "cpu")
    save_tokens(arguments, project, ours, directory / "tokens.npz")
    peers = [run_peer(arguments, recipe, dtype, directory / "tokens.npz") for dtype in arguments.dtypes]
    peer = min(peers, key=lambda result: result["seconds"])
    label = f"{method} {recipe}"
    if ours["router_change"] is None:
        label += f", at {compute_matmul_utilization(arguments, ours):.0%} of torch.mm's rate"
    print_row(label, ours, peer)
    yield peer["seconds"] >= MIN_SPEEDUP * ours["seconds"]["compress"]
    yield ours["perplexity"] <= MAX_PERPLEXITY_RATIO * peer["perplexity"]

    if recipe == "50%" and not arguments.without_refined:
        for which, ratio in MAX_REFINED_TIME_RATIOS.items():
            refined = compress(arguments, project, "refined", recipe, "--device", "cpu")
            print_row(f"refined {recipe}, {which} run", refined, peer)
            yield refined["seconds"]["compress"] <= ratio * peer["seconds"]


def compare_sweeps(arguments, directory):
    """Both sides evaluate every point. Ours is timed from the program's start to its exit."""
    project, tokens = directory / "sweep.h5", directory / "tokens.npz"
    options = ["--method", "sparsegpt", "--sparsity", ",".join(SWEEP), "--device", "cpu", *get_data_options(arguments)]
    ours = measure_seconds(run_cli_json, "sweep", arguments.model, "--project", project, *options)
    save_tokens(arguments, project, run_cli_json("runs", project)["runs"][0], tokens)
    sweeps = [[run_peer(arguments, point, dtype, tokens) for point in SWEEP] for dtype in arguments.dtypes]
    theirs = min(sum(run["seconds"] + run["evaluation_seconds"] for run in sweep) for sweep in sweeps)
    print(f"| 5-point sweep, evaluated | {ours:.1f} s | {theirs:.1f} s | {theirs / ours:.1f}x |", flush=True)
    return theirs >= MIN_SWEEP_SPEEDUP * ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser, ["50%", "4-bit"])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--blocks", type=int, help="keeps only the model's first blocks, to shorten a long run")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with another llm-compressor release")
    parser.add_argument("--without-refined", action="store_true")
    parser.add_argument("--sweep", action="store_true", help="also times a sweep over five sparsities")
    arguments = parser.parse_args()

    print("| | Espalier: time, perplexity | llm-compressor | speedup |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        if arguments.blocks:
            arguments.model = save_first_blocks(arguments, Path(directory, "model"))
        met = [is_met for recipe in arguments.recipes for is_met in compare(arguments, Path(directory), recipe)]
        if arguments.sweep:
            met.append(compare_sweeps(arguments, Path(directory)))
    print(f"{sum(met)} of {len(met)} targets met")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
