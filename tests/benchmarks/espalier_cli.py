"""Shared benchmark helpers: CLI invocation, test data paths and recipes."""

import json
import os
import subprocess
import time
from pathlib import Path

PROGRAM = Path(os.environ.get("ESPALIER_BIN", Path(__file__).parents[2] / "build/bin"), "espalier-cli")

# Each recipe's options, and the paper's method for it.
RECIPES = {
    "50%": (["--sparsity", "0.5"], "sparsegpt"),
    "70%": (["--sparsity", "0.7"], "sparsegpt"),
    "2:4": (["--sparsity", "2:4"], "sparsegpt"),
    "4-bit": (["--bits", "4", "--group-size", "64"], "gptq"),
    "3-bit": (["--bits", "3", "--group-size", "64"], "gptq"),
    "joint": (["--sparsity", "0.5", "--bits", "4", "--group-size", "64"], "sparsegpt"),
}


def get_text_path(name):
    return Path(os.environ["ESPALIER_TEST_DATA"], "text", name)


def add_common_arguments(parser, recipes=None):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    if recipes:
        parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=recipes)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--windows", type=int, default=24, help="number of WikiText-2 evaluation sequences")


def run_cli_json(*arguments):
    result = subprocess.run([PROGRAM, *map(str, arguments), "--json"], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout)


def measure_seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def get_data_options(arguments):
    """Calibrates on C4 and evaluates on WikiText-2."""
    return [
        *[
            "--calibration",
            get_text_path("c4_en_sample.jsonl"),
            "--samples",
            arguments.samples,
            "--length",
            arguments.length,
        ],
        *["--eval", get_text_path("wiki.test.joined.txt"), "--eval-count", arguments.windows],
    ]


def compress(arguments, project, method, recipe, *options):
    options = ["--method", method, *RECIPES[recipe][0], *options, *get_data_options(arguments)]
    return run_cli_json("compress", arguments.model, "--project", project, *options)
