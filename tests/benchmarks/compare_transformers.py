"""Times evaluation, tokenization and calibration text generation against transformers, in fp32 on the CPU.

Espalier reports no time for the last two, so each is the difference between two commands, with and without that work.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from espalier_cli import add_common_arguments, get_text_path, measure_seconds, run_cli_json

TEXT = get_text_path("wiki.test.joined.txt")


def measure_evaluation(arguments, model, tokenizer):
    ids = tokenizer(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    sequences = ids[: arguments.windows * arguments.length].view(-1, 1, arguments.length)
    options = ["--eval", TEXT, "--length", arguments.length, "--eval-count", arguments.windows, "--device", "cpu"]
    ours = run_cli_json("evaluate", arguments.model, *options)["seconds"]["evaluate"]
    return ours, sum(measure_seconds(model, sequence, labels=sequence) for sequence in sequences)


def measure_tokenization(arguments, tokenizer, directory):
    long_text = TEXT.read_text(encoding="utf-8") * 8
    (directory / "long.txt").write_text(long_text, encoding="utf-8")
    (directory / "short.txt").write_text(long_text[:1000], encoding="utf-8")
    command = ["evaluate", arguments.model, "--length", 8, "--eval-count", 1, "--device", "cpu", "--eval"]
    long, short = (measure_seconds(run_cli_json, *command, directory / name) for name in ("long.txt", "short.txt"))
    return long - short, measure_seconds(tokenizer, long_text)


def measure_generation(arguments, model, tokenizer, directory):
    command = ["compress", arguments.model, "--project", directory / "study.h5", "--method", "wanda", "--device", "cpu"]
    command += ["--samples", arguments.samples, "--length", arguments.length, "--eval-count", 0]
    ours = measure_seconds(run_cli_json, *command) - measure_seconds(
        run_cli_json, *command
    )  # The second run reuses the cached text.
    starts = torch.full((arguments.samples, 1), tokenizer.eos_token_id)
    lengths = {"min_length": arguments.length, "max_length": arguments.length}
    return ours, measure_seconds(
        model.generate, starts, attention_mask=torch.ones_like(starts), do_sample=True, **lengths
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    with tempfile.TemporaryDirectory() as directory, torch.inference_mode():
        rows = {
            "perplexity": measure_evaluation(arguments, model, tokenizer),
            "tokenizing WikiText-2 eight times": measure_tokenization(arguments, tokenizer, Path(directory)),
            "generating calibration text": measure_generation(arguments, model, tokenizer, Path(directory)),
        }
    print("| | Espalier | transformers | speedup |\n|---|---|---|---|")
    for work, (ours, theirs) in rows.items():
        print(f"| {work} | {ours:.1f} s | {theirs:.1f} s | {theirs / ours:.1f}x |")


if __name__ == "__main__":
    main()
