"""Every tensor and setting that changes a model's function is applied, or named in an error before the run."""

import argparse
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification

from exported_runs import get_rejection_message
from programs import compress, get_espalier_logits, load_model, run_cli, run_cli_json
from sam_models import (
    compute_iou,
    draw_image,
    predict_espalier_mask,
    predict_transformers_masks,
    save_meta_checkpoint,
    save_random_sam,
)
from tiny_models import YARN_ROPE, save_model, update_json

IDS = list(range(3, 123, 2))
BOX = [90, 50, 200, 150]
BOX_PROMPT = ["--box", ",".join(map(str, BOX))]
SMALL_RUN = ["--method", "rtn", "--samples", 2, "--length", 16, "--eval-count", 1]


def reject_compress(model):
    message = get_rejection_message("compress", model, "--project", model.parent / "a.h5", *SMALL_RUN)
    assert not (model.parent / "a.h5").exists()
    return message


def add_tensors(model, **tensors):
    stored = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(stored | tensors, model / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"rope_parameters": YARN_ROPE}),
        ("qwen3", {"rope_parameters": YARN_ROPE | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
        ("llama-2", {"rope_parameters": YARN_ROPE | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen2", {"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 5e3}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gpt2", {"num_attention_heads": 2}),
    ],
)
@torch.no_grad()
def test_setting_is_applied(family, settings, tmp_path):
    save_model(family, tmp_path)
    unchanged = get_espalier_logits(tmp_path, IDS)
    update_json(tmp_path / "config.json", **settings)
    expected = load_model(tmp_path)(torch.tensor([IDS])).logits[0]
    assert torch.allclose(get_espalier_logits(tmp_path, IDS), expected, atol=1e-3)
    assert not torch.allclose(unchanged, expected, atol=1e-2)


@pytest.mark.parametrize(
    "settings",
    [
        {"is_causal": False},
        {"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}},
        {"architectures": ["LlamaModel"]},
        {"layer_types": ["full_attention", "linear_attention"]},
        {"attention_chunk_size": 8},
    ],
)
def test_setting_is_rejected_by_name(settings, tmp_path):
    save_model("llama-2", model := tmp_path / "model")
    update_json(model / "config.json", **settings)
    assert next(iter(settings)) in reject_compress(model)


def test_sequence_classifier_is_rejected(tmp_path):
    save_model("qwen3", model := tmp_path / "model")
    AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(model)).save_pretrained(model)
    assert "Qwen3ForSequenceClassification" in reject_compress(model)
    update_json(model / "config.json", architectures=None)
    assert "score.weight" in reject_compress(model)


def test_only_inert_tensors_may_be_unused(tmp_path):
    save_model("llama-2", model := tmp_path / "model")
    add_tensors(model, **{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert len(get_espalier_logits(model, IDS)) == len(IDS)
    add_tensors(model, **{"model.layers.1.mlp.up_proj.bias": torch.ones(96)})
    assert "model.layers.1.mlp.up_proj.bias" in reject_compress(model)


def test_adapter_beside_the_weights_is_rejected(tmp_path):
    save_model("llama-2", model := tmp_path / "model")
    (model / "adapter_config.json").write_text("{}")
    assert "adapter_config.json" in reject_compress(model)


def make_training_checkpoints(state):
    parameter = torch.nn.Parameter(torch.zeros(3))
    parameter.grad = torch.ones(3)
    optimizer = torch.optim.AdamW([parameter])
    optimizer.step()
    extras = {"args": argparse.Namespace(rate=np.float64(0.1), tags={"a"}), "loss": torch.ones(())}
    return [
        {"model": state, "optimizer": optimizer.state_dict(), **extras},
        {"epoch": 9, "state_dict": {f"model.{name}": tensor for name, tensor in state.items()}},
        {f"module._orig_mod.{name}": tensor for name, tensor in state.items()},
    ]


@pytest.mark.parametrize("is_zipped", [True, False])
def test_language_model_training_checkpoint(is_zipped, tmp_path):
    state = save_model("llama-2", tmp_path).state_dict()
    expected = get_espalier_logits(tmp_path, IDS)
    for checkpoint in make_training_checkpoints(state):
        torch.save(checkpoint, tmp_path / "last.ckpt", _use_new_zipfile_serialization=is_zipped)
        assert torch.equal(get_espalier_logits(tmp_path / "last.ckpt", IDS), expected)


def test_two_state_dicts_are_ambiguous(tmp_path):
    state = save_model("llama-2", model := tmp_path / "model").state_dict()
    torch.save({"model": state, "ema": dict(state)}, model / "last.pt")
    assert 'checkpoint["ema"], checkpoint["model"]' in reject_compress(model / "last.pt")


def test_changed_tokenizer_invalidates_a_run(tmp_path):
    save_model("llama-2", model := tmp_path / "model")
    compress(model, tmp_path / "a.h5", *SMALL_RUN)
    update_json(model / "tokenizer.json")
    run_cli_json("export", tmp_path / "a.h5", "--out", tmp_path / "after_reformatting")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    assert "chat template" in get_rejection_message("export", tmp_path / "a.h5", "--out", tmp_path / "out")


@pytest.fixture(scope="module")
def saved_sam(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sam")
    save_random_sam(directory / "model", "tiny")
    (directory / "images").mkdir()
    draw_image(directory / "images/0.png", 0)
    return directory


@pytest.fixture
def sam(saved_sam, tmp_path):
    shutil.copytree(saved_sam, tmp_path, dirs_exist_ok=True)
    return tmp_path / "model", tmp_path / "images/0.png"


@pytest.mark.parametrize(
    "settings",
    [
        {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]},
        {"do_normalize": False, "rescale_factor": 0.01},
        {"resample": 3, "size": {"longest_edge": 160}},
    ],
)
def test_sam_preprocessor_is_applied(settings, sam):
    model, image = sam
    unchanged = predict_espalier_mask(model, image, *BOX_PROMPT)
    update_json(model / "preprocessor_config.json", **settings)
    expected, _ = predict_transformers_masks(model, image, BOX, [140, 100])
    assert compute_iou(predict_espalier_mask(model, image, *BOX_PROMPT), expected) > 0.99
    assert compute_iou(unchanged, expected) < 0.9


def test_sam_unsupported_features_are_named(sam):
    model, image = sam
    for name, change in [
        ("do_pad", lambda: update_json(model / "preprocessor_config.json", do_pad=False)),
        ("adapter.weight", lambda: add_tensors(model, **{"vision_encoder.layers.0.adapter.weight": torch.ones(4)})),
        ("use_rel_pos", lambda: update_json(model / "config.json", vision_config={"use_rel_pos": False})),
    ]:
        change()
        result = run_cli("segment", model, image, *BOX_PROMPT, "--out", model.parent / "mask.png")
        assert result.returncode == 2
        assert name in result.stderr


def test_sam_training_checkpoint(sam):
    model, image = sam
    file = save_meta_checkpoint(model, model.parent / "sam.pth")
    expected = predict_espalier_mask(file, image, *BOX_PROMPT)
    for checkpoint in make_training_checkpoints(torch.load(file)):
        torch.save(checkpoint, file)
        assert np.array_equal(predict_espalier_mask(file, image, *BOX_PROMPT), expected)
