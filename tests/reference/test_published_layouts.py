"""Checkpoints as vendors publish them: multimodal, with stacked experts or extra modules, in FP8 or MXFP4."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from exported_runs import create_evaluated_run, export_as, get_rejection_message
from programs import get_espalier_logits, load_model
from test_gguf import assert_matches_espalier
from test_gguf import pytestmark as requires_llama_cpp
from test_recent_families import IDS, assert_exports_match_run, assert_same_function
from tiny_models import MULTIMODAL_MODELS, save_model, save_multimodal_model, update_json

QUANTIZATION = ["--method", "gptq", "--bits", 4, "--symmetric"]


def update_tensors(directory, update):
    tensors = load_file(directory / "model.safetensors")
    update(tensors)
    save_file(tensors, directory / "model.safetensors")
    return tensors


@torch.no_grad()
def assert_same_logits(model, directory):
    torch.testing.assert_close(
        get_espalier_logits(directory, IDS.tolist()), model(IDS[None]).logits[0], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("model_type", MULTIMODAL_MODELS)
def test_multimodal_model_keeps_its_other_modules(model_type, tmp_path):
    model = save_multimodal_model(model_type, tmp_path / "model")
    source = update_tensors(tmp_path / "model", lambda tensors: tensors.update({"mtp.fc.weight": torch.randn(64, 128)}))
    assert_same_logits(model, tmp_path / "model")
    assert_exports_match_run(tmp_path, create_evaluated_run(tmp_path / "model", tmp_path, *QUANTIZATION))

    other_names = [name for name in source if "language_model" not in name]
    assert len(other_names) > 10
    for format in ["dense", "compressed-tensors"]:
        exported = load_file(tmp_path / format / "model.safetensors")
        assert all(torch.equal(exported[name], source[name]) for name in other_names)
    assert "mtp" in str(
        json.loads((tmp_path / "compressed-tensors/config.json").read_text())["quantization_config"]["ignore"]
    )


@requires_llama_cpp
def test_gguf_of_multimodal_model_is_its_text_decoder(tmp_path):
    save_multimodal_model("gemma3", tmp_path / "model")
    perplexity = create_evaluated_run(
        tmp_path / "model", tmp_path, "--method", "rtn", "--bits", 8, "--symmetric", count=1
    )
    assert_matches_espalier(export_as("gguf", tmp_path, "model.gguf"), export_as("dense", tmp_path), perplexity, 0.04)


def test_stacked_qwen_experts(tmp_path):
    model = save_model("qwen3.5-moe", tmp_path / "model")
    save_file(model.state_dict(), tmp_path / "model/model.safetensors")
    assert_same_logits(model, tmp_path / "model")
    perplexity = create_evaluated_run(tmp_path / "model", tmp_path, *QUANTIZATION, "--expert-sparsity", 0.25)
    dense = load_file(assert_exports_match_run(tmp_path, perplexity) / "model.safetensors")
    assert dense["model.layers.0.mlp.experts.gate_up_proj"].shape == (6, 64, 64)


@pytest.mark.parametrize(
    ("family", "removed_keys", "added"),
    [
        (
            "gemma3",
            ["rope_parameters", "layer_types"],
            {
                "rope_theta": 1e4,
                "rope_local_base_freq": 100.0,
                "sliding_window_pattern": 2,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        ("gemma4-unified", ["per_layer_config"], {"global_head_dim": 64, "num_global_key_value_heads": 1}),
        ("gpt-neox", ["rope_parameters"], {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("lfm2", ["layer_types", "intermediate_size"], {"block_ff_dim": 130}),
        ("qwen3.5", ["layer_types"], {"full_attention_interval": 2}),
        ("bloom", ["hidden_size"], {"n_embed": 96}),
        ("phi3", [], {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
    ],
)
def test_published_config_keys(family, removed_keys, added, tmp_path):
    save_model(family, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for key in removed_keys:
        del config[key]
    (tmp_path / "config.json").write_text(json.dumps(config | added))
    assert_same_function(load_model(tmp_path), tmp_path)


def quantize_to_fp8(weight, block_size):
    """Returns the codes, the scale of each block, and the dequantized weight."""
    rows, columns = weight.shape
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], block_size, ceil_mode=True)[0] / 448
    expanded = scales.repeat_interleave(block_size[0], 0).repeat_interleave(block_size[1], 1)[:rows, :columns]
    codes = (weight / expanded).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * expanded


@pytest.mark.parametrize("is_per_tensor", [False, True])
def test_fp8_checkpoint(is_per_tensor, tmp_path):
    # 160 is not a multiple of the block size.
    save_model("qwen3-moe", source := tmp_path / "model", hidden_size=160, head_dim=64)
    tensors = load_file(source / "model.safetensors")
    dequantized = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], scales, dequantized[name] = quantize_to_fp8(
            tensors[name], tensors[name].shape if is_per_tensor else (128, 128)
        )
        tensors[name + "_scale_inv"] = scales.squeeze() if is_per_tensor else scales
        if is_per_tensor:
            tensors[name.replace(".weight", ".activation_scale")] = torch.ones(())
    save_file(dequantized, source / "model.safetensors")
    model = load_model(source).cpu()
    logits = model(IDS[None]).logits[0].detach()
    (source / "model.safetensors").unlink()
    save_file(tensors, source / "model.safetensors")
    update_json(
        source / "config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": None if is_per_tensor else [128, 128]},
    )

    torch.testing.assert_close(get_espalier_logits(source, IDS.tolist()), logits, atol=1e-3, rtol=0)
    assert_exports_match_run(tmp_path, create_evaluated_run(source, tmp_path, *QUANTIZATION, "--layers", "o_proj=skip"))

    name = "model.layers.1.self_attn.q_proj.weight_scale_inv"
    save_file(tensors | {name: torch.ones(3, 3)}, source / "model.safetensors")
    assert f"{name} has the shape [3, 3]" in get_rejection_message("evaluate", source)


@torch.no_grad()
def test_mxfp4_checkpoint(tmp_path):
    model = save_model("gpt-oss", source := tmp_path / "model")

    def quantize_experts(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            expert_count, columns, rows = tensors.pop(name).shape
            blocks = tensors[name + "_blocks"] = torch.randint(
                256, (expert_count, rows, columns // 32, 16), dtype=torch.uint8
            )
            scales = tensors[name + "_scales"] = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))

    update_tensors(source, quantize_experts)
    update_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same_logits(model, source)
    assert_exports_match_run(
        tmp_path, create_evaluated_run(source, tmp_path, *QUANTIZATION, "--layers", "experts.2.*=skip")
    )
