"""Every weight format, in its real loader; size limits; and imports of other tools' files."""

import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from gguf import dequantize
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import test_gguf
from exported_runs import (
    CALIBRATION,
    LENGTH,
    compute_perplexity,
    create_evaluated_run,
    export_as,
    get_rejection_message,
    load_eval_sequences,
)
from programs import TEXT, load_model, run_cli_json
from test_gguf import assert_matches_espalier, convert_to_gguf, read_tensors, run_llama_cpp
from tiny_models import save_byte_tokenizer, save_model

requires_llama_cpp = test_gguf.pytestmark
# K-quants need rows of a multiple of 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
DATA = [*CALIBRATION, "--eval", TEXT, "--length", LENGTH]


@torch.no_grad()
def save_wide_model(directory, family="llama-2", **changes):
    """Shrinks the weights, since a wide model with those of `save_model` amplifies llama.cpp's 8-bit activations."""
    model = save_model(family, directory, **WIDE | changes)
    for name, parameter in model.named_parameters():
        if "proj" in name:
            parameter.mul_(0.4)
    model.save_pretrained(directory)
    return directory


@torch.no_grad()
def compute_loaded_perplexity(export, count):
    """Loads the export with default arguments, and thus in the dtype that it declares."""
    sequences = load_eval_sequences(export, count)
    return compute_perplexity(AutoModelForCausalLM.from_pretrained(export)(sequences).logits, sequences)


def get_directory_size(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


def assert_packed_export_converts_losslessly(directory):
    run_cli_json("export", export_as("packed", directory), "--out", directory / "unpacked")
    expected, actual = (load_file(directory / name / "model.safetensors") for name in ["dense", "unpacked"])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_import_reproduces_run(directory, export, perplexity):
    imported = run_cli_json("import", directory / "study.h5", export)
    assert imported["perplexity"] == pytest.approx(perplexity, rel=1e-5)
    return imported


@requires_llama_cpp
@pytest.mark.parametrize(
    ("family", "method", "names"),
    [
        ("llama-2", "refined", "q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs q4_1"),
        ("llama-3", "gptq", "q5_1 q4_k iq4_xs q6_k q3_k q8_0 q2_k q5_k"),
    ],
)
def test_gguf_types(family, method, names, tmp_path):
    *layer_formats, embedding_format = names.split()
    projections = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    rules = [f"--layers={projection}={name}" for projection, name in zip(projections, layer_formats, strict=True)]
    options = ["--target", "llama.cpp", "--method", method, "--embedding-format", embedding_format, *rules]
    perplexity = create_evaluated_run(save_wide_model(tmp_path / "model", family), tmp_path, *options, count=1)
    file, dense = export_as("gguf", tmp_path, "model.gguf"), export_as("dense", tmp_path)
    assert_matches_espalier(file, dense, perplexity, tolerance=0.04)

    tensors, weights = read_tensors(file), load_file(dense / "model.safetensors")
    assert {tensor.tensor_type.name.lower() for tensor in tensors.values()} == {"f32", *names.split()}
    sources = {"attn_v": "self_attn.v", "attn_output": "self_attn.o", "ffn_gate": "mlp.gate", "ffn_down": "mlp.down"}
    pairs = {f"blk.1.{name}": f"layers.1.{source}_proj" for name, source in sources.items()}
    for name, source in (pairs | {"token_embd": "embed_tokens"}).items():
        tensor = tensors[f"{name}.weight"]
        assert torch.equal(torch.tensor(dequantize(tensor.data, tensor.tensor_type)), weights[f"model.{source}.weight"])
    assert_packed_export_converts_losslessly(tmp_path)
    assert assert_import_reproduces_run(tmp_path, file, perplexity)["export_bytes"] == file.stat().st_size
    assert "for GGUF" in get_rejection_message(
        "export",
        tmp_path / "study.h5",
        "--run",
        run_cli_json("runs", tmp_path / "study.h5")["runs"][0]["run"],
        "--format",
        "compressed-tensors",
        "--out",
        tmp_path / "rejected",
    )


def test_rows_that_no_super_block_divides_take_the_fallback_format(tmp_path):
    save_wide_model(tmp_path / "model", intermediate_size=96)
    options = ["--method", "rtn", "--target", "llama.cpp", "--bits", 6, *DATA, "--eval-count", 0]
    run = run_cli_json("compress", tmp_path / "model", "--project", tmp_path / "study.h5", *options)
    assert {(layer["columns"], layer["weight_format"]) for layer in run["layers"]} == {(256, "q6_k"), (96, "q8_0")}


@pytest.mark.parametrize(
    ("family", "options", "expected_format"),
    [
        ("llama-2", "--weight-format nvfp4 --target vllm --embedding-format fp8", "mixed-precision"),
        ("llama-3", "--weight-format nvfp4 --sparsity 2:4", "nvfp4-pack-quantized"),
        ("qwen2", "--weight-format mxfp4 --method gptq", "mxfp4-pack-quantized"),
        ("qwen3", "--weight-format fp8 --method rtn", "float-quantized"),
        ("llama-2", "--activation-format int8 --target vllm", "int-quantized"),
        ("qwen2", "--activation-format fp8 --method gptq --layers down_proj=nvfp4", "mixed-precision"),
        ("llama-2", "--bits 4 --embedding-format int8 --target transformers", "mixed-precision"),
        ("llama-2", "--bits 4 --embedding-format fp8 --method gptq", "mixed-precision"),
        ("llama-3", "--bits 4 --embedding-format int8", "pack-quantized"),
        ("llama-2", "--weight-format mxfp4 --embedding-format nvfp4 --target transformers", "mixed-precision"),
        ("mixtral", "--weight-format mxfp4 --method gptq", "mxfp4-pack-quantized"),
        ("mixtral", "--activation-format fp8 --method gptq", "float-quantized"),
        ("mixtral", "--activation-format int8 --method gptq", "mixed-precision"),
    ],
)
def test_compressed_tensors_formats(family, options, expected_format, tmp_path):
    save_model(family, tmp_path / "model")
    perplexity = create_evaluated_run(tmp_path / "model", tmp_path, *options.split())
    export, dense = export_as("compressed-tensors", tmp_path), export_as("dense", tmp_path)
    assert json.loads((export / "config.json").read_text())["quantization_config"]["format"] == expected_format
    assert compute_loaded_perplexity(export, 2) == pytest.approx(perplexity, rel=0.005)
    assert ("weights only" in (dense / "README.md").read_text()) == ("activation" in options)
    assert_packed_export_converts_losslessly(tmp_path)
    if family != "llama-3" or "embedding" not in options:
        assert_import_reproduces_run(tmp_path, export, perplexity)


def test_nvfp4_shares_its_global_scale_within_fused_layers(tmp_path):
    save_model("llama-2", tmp_path / "model")
    create_evaluated_run(tmp_path / "model", tmp_path, "--weight-format", "nvfp4", "--target", "vllm")
    tensors = load_file(export_as("compressed-tensors", tmp_path) / "model.safetensors")
    assert len({tensors[f"model.layers.0.self_attn.{name}_proj.weight_global_scale"].item() for name in "qkv"}) == 1


def test_nvfp4_experts_are_rejected_for_transformers(tmp_path):
    save_model("mixtral", tmp_path / "model")
    options = ["--project", tmp_path / "study.h5", "--weight-format", "nvfp4", "--target", "transformers"]
    assert "ignores the global scale" in get_rejection_message("compress", tmp_path / "model", *options)


@pytest.mark.parametrize(
    ("family", "options", "export_format", "size"),
    [
        pytest.param("llama-3", "--target llama.cpp", "gguf", 360_000, marks=requires_llama_cpp),
        pytest.param("mixtral", "--target llama.cpp --method gptq", "gguf", 1_900_000, marks=requires_llama_cpp),
        ("llama-2", "--target transformers", "compressed-tensors", 500_000),
        ("llama-2", "--target vllm --method rtn --layers layers.0.*.k_proj=8bits", "compressed-tensors", 900_000),
        ("llama-2", "--bits auto", "packed", 450_000),
    ],
)
def test_size_limit(family, options, export_format, size, tmp_path):
    # With every expert selected, llama.cpp's 8-bit activations cannot change the selection.
    model = save_wide_model(tmp_path / "model", family, **({"num_experts_per_tok": 8} if family == "mixtral" else {}))
    options = [*options.split(), "--size", f"{size}B", *DATA, "--eval-count", 1]
    run = run_cli_json("compress", model, "--project", tmp_path / "study.h5", *options)
    export = export_as(export_format, tmp_path)
    assert 0.95 * size < get_directory_size(export) <= size
    assert len({layer["weight_format"] for layer in run["layers"]}) > 1
    assert all(text in (export / "README.md").read_text() for text in ["Size:", "Weight formats:", "To run it:"])
    if export_format == "gguf":
        (file,) = export.glob("*.gguf")
        assert f"llama-cli -m {file.name}" in (export / "README.md").read_text()
        assert_matches_espalier(file, export_as("dense", tmp_path), run["perplexity"], tolerance=0.2)
    elif export_format == "compressed-tensors":
        assert compute_loaded_perplexity(export, 1) == pytest.approx(run["perplexity"], rel=0.003)
    if "vllm" in options:
        assert {layer["weight_format"] for layer in run["layers"][:3]} == {"int8"}


@requires_llama_cpp
def test_import_from_llama_quantize(tmp_path):
    model = save_wide_model(tmp_path / "model", "llama-3")
    source, file = convert_to_gguf(model), tmp_path / "theirs.gguf"
    run_llama_cpp("llama-quantize", source, file, "Q3_K_M", 1)
    options = ["--reference", model, *DATA, "--eval-count", 1]
    run = run_cli_json("import", tmp_path / "study.h5", file, *options)
    assert (run["name"], run["export_bytes"]) == ("theirs.gguf", file.stat().st_size)
    assert all(layer["relative_error"] > 0 for layer in run["layers"])
    assert_matches_espalier(file, model, run["perplexity"], tolerance=1)
    assert "imported" in get_rejection_message("export", tmp_path / "study.h5", "--out", tmp_path / "out")

    def get_import_error(path, reference=model):
        return get_rejection_message("import", tmp_path / "rejected.h5", path, "--reference", reference)

    run_llama_cpp("llama-quantize", source, tmp_path / "unsupported.gguf", "IQ3_S", 1)
    assert "GGUF type IQ3_S" in get_import_error(tmp_path / "unsupported.gguf")
    assert "equal those of the reference" in get_import_error(source)
    (tmp_path / "truncated.gguf").write_bytes(file.read_bytes()[:-100])
    assert "truncated or corrupt" in get_import_error(tmp_path / "truncated.gguf")
    other = load_model(model)
    other.model.norm.weight.data.add_(0.1)
    other.save_pretrained(tmp_path / "other")
    save_byte_tokenizer(tmp_path / "other")
    assert "output_norm.weight differs" in get_import_error(file, tmp_path / "other")
    assert not (tmp_path / "rejected.h5").exists()


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8_DYNAMIC", "W8A8"])
@torch.no_grad()
def test_import_from_compressed_tensors(preset, tmp_path):
    reference, export = save_wide_model(tmp_path / "model"), tmp_path / "theirs"
    model, scheme = load_model(reference), preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.view(*module.weight_scale.shape, -1)
            scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            module.weight_scale.copy_(scale)
            module.weight_zero_point.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(export)
    compressor.update_config(export)
    save_byte_tokenizer(export)

    run = run_cli_json("import", tmp_path / "study.h5", export, "--reference", reference, *DATA, "--eval-count", 2)
    assert run["perplexity"] == pytest.approx(compute_loaded_perplexity(export, 2), rel=0.003)
    assert run["export_bytes"] == get_directory_size(export)
