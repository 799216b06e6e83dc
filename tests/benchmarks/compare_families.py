"""Times each family's forward pass against transformers', on random weights in fp32 on the CPU.

Espalier's time includes reading the weights. Exits with 1 if a family is slower.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from espalier_cli import get_text_path, measure_seconds, run_cli_json

sys.path.append(str(Path(__file__).parents[1] / "reference"))
from tiny_models import RECENT_FAMILIES, get_config_values, save_model

# Each replaces the tiny model's value, if it sets that key.
SIZES = {
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "head_dim": 128,
    "global_head_dim": 256,
    "intermediate_size": 2048,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "num_experts": 32,
    "hidden_size_per_layer_input": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "hc_lowrank": 160,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "sliding_window": 256,
    "max_position_embeddings": 2048,
}


def get_size_changes(family):
    values = get_config_values(family)
    changes = {key: size for key, size in SIZES.items() if values.get(key)}
    if family == "phi3":
        changes["rope_parameters"] = {"rope_type": "default"}
    return changes


@torch.inference_mode()
def compare(arguments, family, directory):
    model = save_model(family, directory, **get_size_changes(family))
    options = ["--eval", get_text_path("c4_en_sample.jsonl"), "--length", arguments.length, "--device", "cpu"]
    ours = run_cli_json("evaluate", directory, *options, "--eval-count", arguments.windows)["seconds"]["evaluate"]
    sequences = torch.randint(256, (arguments.windows, 1, arguments.length))
    theirs = sum(measure_seconds(model, sequence, labels=sequence, use_cache=False) for sequence in sequences)
    print(f"| {family} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.2f}x |", flush=True)
    return ours <= theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=RECENT_FAMILIES, default=list(RECENT_FAMILIES))
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--windows", type=int, default=4, help="number of sequences")
    arguments = parser.parse_args()

    print("| family | Espalier | transformers | speedup |\n|---|---|---|---|")
    met = []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as directory:
            met.append(compare(arguments, family, Path(directory)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
