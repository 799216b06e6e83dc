"""Compresses one model with llm-compressor, and prints the seconds that it took as JSON.

Runs as a subprocess in llm-compressor's environment. Only `oneshot` is timed: loading and saving are excluded.
"""

import argparse
import json
import re
import time

import numpy as np
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

ATTENTION_WEIGHT_PATTERN = re.compile(r"\.\d+\.\w*att\w*\.\w+\.weight")


def create_modifier(recipe, group_size):
    if recipe.endswith("fp4"):
        return GPTQModifier(targets=["Linear"], scheme=f"{recipe.upper()}A16", ignore=["lm_head"])
    if recipe == "4-bit":
        weights = QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=group_size)
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        return GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head", "re:.*router.*"])

    from llmcompressor.modifiers.pruning import SparseGPTModifier  # Releases after 0.14 lack it.

    sparsity, structure = (0.5, recipe) if recipe == "2:4" else (float(recipe.removesuffix("%")) / 100, "0:0")
    return SparseGPTModifier(sparsity=sparsity, mask_structure=structure, ignore=["re:.*lm_head"])


def measure_compression_seconds(model, tokenizer, calibration, recipe, group_size=64, **options):
    dataset = Dataset.from_dict({"input_ids": calibration, "attention_mask": np.ones_like(calibration)})
    start = time.perf_counter()
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=dataset,
        recipe=create_modifier(recipe, group_size),
        num_calibration_samples=len(calibration),
        max_seq_length=calibration.shape[1],
        **options,
    )
    return time.perf_counter() - start


def compute_perplexity(model, sequences):
    with torch.no_grad():
        losses = [model(sequence[None], labels=sequence[None]).loss for sequence in sequences.to(model.device)]
    return torch.stack(losses).mean().exp().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("recipe", help="a sparsity such as 50%%, 2:4, 4-bit, nvfp4 or mxfp4")
    parser.add_argument("dtype", choices=["float32", "bfloat16"])
    parser.add_argument("tokens", help="an .npz file with the arrays calibration and evaluation")
    parser.add_argument("export", nargs="?", help="saves the model to this directory, instead of evaluating it")
    arguments = parser.parse_args()

    tokens = np.load(arguments.tokens)
    calibration = tokens["calibration"].astype(np.int64)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    name = [name for name, _ in model.named_parameters() if ATTENTION_WEIGHT_PATTERN.search(name)][-1]
    original = model.get_parameter(name).clone()
    seconds = measure_compression_seconds(model, tokenizer, calibration, arguments.recipe)
    # Recent releases replace the weight with its packed form.
    result_weight = dict(model.named_parameters()).get(name)
    if result_weight is not None and result_weight.equal(original):
        raise SystemExit(f"llm-compressor did not modify {name}, so the timing is invalid")
    if arguments.export:
        model.save_pretrained(arguments.export, save_compressed=True)
        return
    start = time.perf_counter()
    result = compute_perplexity(model.float(), torch.from_numpy(tokens["evaluation"]).long())
    print(json.dumps({"seconds": seconds, "perplexity": result, "evaluation_seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
