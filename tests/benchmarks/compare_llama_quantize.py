"""Compares `--target llama.cpp --size` with llama-quantize and an importance matrix, at the size of each of its types.

Both calibrate on the same C4 text, and llama.cpp evaluates every file on WikiText-2.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from espalier_cli import get_text_path, run_cli_json

LENGTH = 512


def run_llama_cpp(program, *arguments):
    command = [Path(os.environ["ESPALIER_LLAMA_CPP"], program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return result.stdout + result.stderr


def get_sequence_options(count, threads):
    return ["--ctx-size", LENGTH, "--batch-size", LENGTH, "--chunks", count, "--threads", threads]


def write_calibration_text(arguments, model, path):
    """Writes the text of `samples` sequences, so that neither tool has a choice."""
    documents = get_text_path("c4_en_sample.jsonl").read_text(encoding="utf-8").splitlines()
    text = "\n\n".join(json.loads(line)["text"] for line in documents)
    encoding = Tokenizer.from_file(f"{model}/tokenizer.json").encode(text, add_special_tokens=False)
    path.write_text(text[: encoding.offsets[arguments.samples * LENGTH + LENGTH // 2][0]], encoding="utf-8")
    return path


def quantize_with_espalier(arguments, text, size, file):
    project = file.with_name("study.h5")
    run = run_cli_json(
        *["compress", arguments.model, "--project", project, "--target", "llama.cpp", "--size", f"{size}B"],
        *["--calibration", text, "--samples", arguments.samples, "--length", LENGTH, "--eval-count", 0],
    )
    run_cli_json("export", project, "--format", "gguf", "--out", file)
    return run["seconds"]["compress"]


def measure_kl(file, eval_options):
    report = run_llama_cpp("llama-perplexity", "--model", file, "--kl-divergence", *eval_options)
    return float(re.search(r"Mean\s+KLD\s*:\s*([\d.]+)", report).group(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face id")
    parser.add_argument(
        "--types",
        nargs="+",
        default=["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q4_K_M:0.9"],
        help="llama-quantize's types. TYPE:FRACTION limits Espalier to that fraction of the size",
    )
    parser.add_argument("--samples", type=int, default=32, help="number of C4 calibration sequences")
    parser.add_argument("--windows", type=int, default=16, help="number of WikiText-2 evaluation sequences")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for llama.cpp")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        directory, dense, matrix = Path(name), Path(name, "dense.gguf"), Path(name, "imatrix.gguf")
        model = snapshot_download(arguments.model, allow_patterns=["*.json", "model*.safetensors", "merges.txt"])
        run_cli_json("export", model, "--format", "gguf", "--out", dense)
        text = write_calibration_text(arguments, model, directory / "c4.txt")
        sequences = get_sequence_options(arguments.samples, arguments.threads)
        run_llama_cpp("llama-imatrix", "--model", dense, "--file", text, "--output", matrix, "--no-ppl", *sequences)
        eval_options = ["--kl-divergence-base", directory / "logits"]
        eval_options += get_sequence_options(arguments.windows, arguments.threads)
        run_llama_cpp(
            "llama-perplexity", "--model", dense, "--file", get_text_path("wiki.test.joined.txt"), *eval_options
        )

        print("| type | llama-quantize: MB, KL | Espalier: MB, KL | KL ratio | seconds |\n|---|---|---|---|---|")
        their_kls = {}
        for index, entry in enumerate(arguments.types):
            kind, _, fraction = entry.partition(":")
            theirs, ours = directory / f"{kind}.gguf", directory / f"ours-{index}.gguf"
            if kind not in their_kls:
                run_llama_cpp("llama-quantize", "--imatrix", matrix, dense, theirs, kind, arguments.threads)
                their_kls[kind] = measure_kl(theirs, eval_options)
            seconds = quantize_with_espalier(arguments, text, int(theirs.stat().st_size * float(fraction or 1)), ours)
            kl = measure_kl(ours, eval_options)
            print(
                f"| {entry} | {theirs.stat().st_size / 1e6:.1f}, {their_kls[kind]:.4f} "
                f"| {ours.stat().st_size / 1e6:.1f}, {kl:.4f} | {kl / their_kls[kind]:.2f} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
