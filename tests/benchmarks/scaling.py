"""Times `sparsegpt` on a small random model, and again with ten times the blocks, the tokens or the runs."""

import tempfile
from pathlib import Path

from espalier_cli import get_text_path, measure_seconds, run_cli_json
from random_llama import save_random_llama


def measure_run_seconds(blocks=3, samples=8, runs=1):
    """Returns the wall time of the process minus its start-up time."""
    with tempfile.TemporaryDirectory() as directory:
        model = Path(directory, "model")
        save_random_llama(model, blocks, hidden_size=512, intermediate_size=1376, num_attention_heads=8)
        sparsities = ",".join(f"{50 + run}%" for run in range(runs))
        command = ["sweep", model, "--project", Path(directory, "study.h5"), "--method", "sparsegpt"]
        command += ["--sparsity", sparsities, "--calibration", get_text_path("c4_en_sample.jsonl"), "--eval-count", 0]
        total = measure_seconds(run_cli_json, *command, "--samples", samples, "--length", 512)
        return total - measure_seconds(run_cli_json, "recipe")


def main():
    baseline = measure_run_seconds()
    print(f"3 blocks, 8 x 512 tokens, one run: {baseline:.1f} s")
    for what, change in {"blocks": {"blocks": 30}, "tokens": {"samples": 80}, "runs": {"runs": 10}}.items():
        print(f"ten times the {what}: {measure_run_seconds(**change) / baseline:.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
