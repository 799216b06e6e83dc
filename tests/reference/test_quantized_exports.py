"""transformers loads our compressed-tensors and gptq exports, and matches our perplexity and the dense logits."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from exported_runs import (
    CALIBRATION,
    compute_perplexity,
    compute_relative_error,
    create_evaluated_run,
    export_as,
    get_rejection_message,
    load_eval_sequences,
)
from programs import load_model
from tiny_models import save_model

# The GPTQ kernels compute only in 16 bits.
LOADERS = {"compressed-tensors": (torch.float32, 1e-5), "gptq": (torch.float16, 0.01)}


@torch.no_grad()
def assert_loads(format, directory, perplexity, tolerance=None):
    dtype, default_tolerance = LOADERS[format]
    out, dense = export_as(format, directory), export_as("dense", directory)
    model, report = AutoModelForCausalLM.from_pretrained(out, dtype=dtype, device_map="cpu", output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    sequences = load_eval_sequences(out)
    logits = model(sequences).logits
    assert compute_perplexity(logits, sequences) == pytest.approx(perplexity, rel=0.01)
    assert compute_relative_error(logits, load_model(dense)(sequences).logits) < (tolerance or default_tolerance)
    assert (out / "model.safetensors").stat().st_size < 0.8 * (dense / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("format", "family", "options"),
    [
        ("compressed-tensors", "llama-3", "--target vllm"),
        ("compressed-tensors", "llama-2", "--bits 2 --group-size 16"),
        ("compressed-tensors", "qwen2", "--bits 3"),
        ("compressed-tensors", "qwen3", "--bits 3 --symmetric --group-size row"),
        ("compressed-tensors", "opt-350m", "--bits 8 --group-size row"),
        ("compressed-tensors", "mistral", "--method sparsegpt --sparsity 2:4 --bits 4 --layers v_proj=16bits"),
        ("compressed-tensors", "opt", "--bits 4 --layers layers.0.fc1=skip --layers fc2=8bits --layers q_proj=5bits"),
        ("gptq", "llama-3", "--bits 4 --symmetric"),
        ("gptq", "qwen3", "--bits 2 --symmetric --group-size 16"),
        ("gptq", "qwen2", "--method gptq --bits 3 --symmetric"),
        ("gptq", "opt", "--bits 8 --symmetric --group-size row --layers fc1=skip"),
        ("gptq", "mistral", "--method sparsegpt --sparsity 2:4 --bits 4 --symmetric"),
    ],
)
def test_tiny_model(format, family, options, tmp_path):
    save_model(family, tmp_path / "model")
    assert_loads(format, tmp_path, create_evaluated_run(tmp_path / "model", tmp_path, *options.split()))


@pytest.mark.parametrize("format", LOADERS)
def test_real_model(format, tmp_path):
    perplexity = create_evaluated_run("HuggingFaceTB/SmolLM2-135M", tmp_path, "--method", "rtn", "--target", "vllm")
    # The dense export rounds each product of a code and its scale to bfloat16.
    assert_loads(format, tmp_path, perplexity, tolerance=0.03)


@pytest.mark.parametrize(
    ("format", "family", "options", "cause"),
    [
        ("compressed-tensors", "llama-2", "--method wanda", "only prunes"),
        ("compressed-tensors", "gpt2", "--method rtn", "Conv1D"),
        ("gptq", "gpt2", "--method rtn --symmetric", "Conv1D"),
        ("gptq", "llama-2", "--method rtn", "symmetric"),
        ("gptq", "llama-2", "--method rtn --symmetric --layers up_proj=8bits", "one quantization scheme"),
        ("gptq", "llama-2", "--method rtn --symmetric --layers layers.0.*=skip", "in every block or in none"),
        ("gguf", "llama-2", "--method rtn --bits 8", "asymmetric 8-bit weights"),
        ("onnx", "llama-2", "--method rtn", "Segment Anything"),
    ],
)
def test_export_rejects_unsupported_run_with_reason(format, family, options, cause, tmp_path):
    save_model(family, tmp_path / "model")
    create_evaluated_run(tmp_path / "model", tmp_path, *options.split())
    assert cause in get_rejection_message(
        "export", tmp_path / "study.h5", "--format", format, "--out", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama-2", "--target vllm --bits 3", "4 or 8 bits"),
        ("llama-2", "--target vllm --layers k_proj=8bits", "fuses"),
        ("opt", "--target llama.cpp", "the OPT family"),
    ],
)
def test_runtime_rejects_unsupported_recipe_before_the_run(family, options, cause, tmp_path):
    save_model(family, tmp_path / "model")
    project = tmp_path / "study.h5"
    assert cause in get_rejection_message(
        "compress", tmp_path / "model", "--project", project, *CALIBRATION, *options.split()
    )
    assert not project.exists()
