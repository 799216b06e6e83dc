"""llama.cpp loads our GGUF files, and gets our tokens, our perplexity and the dense export's logits."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader, dequantize
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers, processors
from transformers import AutoTokenizer

from exported_runs import (
    LENGTH,
    compute_perplexity,
    compute_relative_error,
    create_evaluated_run,
    export_as,
    get_rejection_message,
    load_eval_sequences,
)
from programs import load_model, run_cli_json
from test_tokenizers import KOREAN, PROSE, STYLES, download_tokenizer
from tiny_models import YARN_ROPE, save_model, update_json

# In CI, a missing llama.cpp fails these tests.
pytestmark = pytest.mark.skipif(
    "ESPALIER_LLAMA_CPP" not in os.environ and "CI" not in os.environ, reason="ESPALIER_LLAMA_CPP is not set"
)


def run_llama_cpp(program, *arguments):
    command = [Path(os.environ["ESPALIER_LLAMA_CPP"], program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout.decode(errors="replace")


def read_tensors(file):
    return {tensor.name: tensor for tensor in GGUFReader(file).tensors}


@torch.no_grad()
def assert_matches_espalier(file, dense, perplexity, tolerance):
    """Compares the first sequence only, as llama.cpp takes text instead of token ids."""
    sequence = load_eval_sequences(dense, 1)
    tokenizer = Tokenizer.from_file(str(dense / "tokenizer.json"))
    prompt = tokenizer.decode(load_eval_sequences(dense).flatten()[: LENGTH + 8].tolist())
    results = file.with_name("results.gguf")
    run_llama_cpp("llama-results", "--model", file, "--prompt", prompt, "--output", results, "--ctx-size", 256, "-t", 1)
    found = read_tensors(results)
    assert found["tokens"].data[:LENGTH].tolist() == sequence[0].tolist()
    logits = torch.tensor(found["logits"].data.reshape(1, len(found["tokens"].data), -1)[:, :LENGTH])
    assert compute_perplexity(logits, sequence) == pytest.approx(perplexity, rel=0.01)
    assert compute_relative_error(logits, load_model(dense)(sequence).logits) < tolerance


@pytest.mark.parametrize(
    ("family", "changes", "options", "types"),
    [
        ("llama-3", {}, "--target llama.cpp", "Q4_0 Q8_0"),
        ("llama-2", {"attention_bias": True, "mlp_bias": True}, "--bits 4", "Q5_0"),
        ("llama-2", {"dtype": torch.bfloat16}, "--sparsity 2:4", "BF16"),
        ("mistral", {"sliding_window": None}, "--target llama.cpp --method gptq --bits 8", "Q8_0"),
        ("qwen2", {}, "--target llama.cpp --method sparsegpt --layers v_proj=5bits", "Q4_0 Q5_0 Q8_0"),
        ("qwen2", {"dtype": torch.float16}, "--bits 3 --group-size row --layers k_proj=skip", "F16 Q4_0"),
        ("qwen2", {"rope_parameters": YARN_ROPE}, "--bits 8 --symmetric", "Q8_0"),
        ("llama-2", {"rope_parameters": YARN_ROPE | {"attention_factor": 1.4}}, "--bits 8 --symmetric", "Q8_0"),
        ("qwen3", {}, "--bits 2 --symmetric --layers down_proj=6bits", "Q4_0 Q8_0"),
    ],
)
def test_tiny_model(family, changes, options, types, tmp_path):
    save_model(family, tmp_path / "model", **changes)
    perplexity = create_evaluated_run(tmp_path / "model", tmp_path, *options.split(), count=1)
    file, dense = export_as("gguf", tmp_path, "model.gguf"), export_as("dense", tmp_path)
    # llama.cpp quantizes each layer's input to 8 bits.
    assert_matches_espalier(file, dense, perplexity, tolerance=0.04)

    tensors, weights = read_tensors(file), load_file(dense / "model.safetensors")
    assert {tensor.tensor_type.name for tensor in tensors.values()} == {"F32", *types.split()}
    assert ("output.weight" in tensors) == ("lm_head.weight" in weights)
    for ours, theirs in {"blk.1.ffn_down": "layers.1.mlp.down_proj", "token_embd": "embed_tokens"}.items():
        tensor, expected = tensors[f"{ours}.weight"], weights[f"model.{theirs}.weight"]
        assert torch.equal(torch.tensor(dequantize(tensor.data, tensor.tensor_type)).to(expected.dtype), expected)


@pytest.mark.parametrize(
    "style",
    [
        "llama-2",
        "mistral-first",
        "llama-3",
        "qwen",
        "qwen3.5",
        "gpt-oss",
        "bloom",
        "gemma",
        "HuggingFaceTB/SmolLM2-135M",
    ],
)
def test_same_tokens(style, tmp_path):
    is_synthetic = style in STYLES
    tokenizer = (
        STYLES[style]() if is_synthetic else Tokenizer.from_file(str(download_tokenizer(style) / "tokenizer.json"))
    )
    save_model("llama-2", tmp_path / "model", vocab_size=tokenizer.get_vocab_size() + 3)
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    run_cli_json("export", tmp_path / "model", "--format", "gguf", "--out", tmp_path / "model.gguf")

    text = f"{PROSE[:6000]}{KOREAN}  IT'S 12345 👍🏽\n\n\tcafé"
    (tmp_path / "text").write_text(text, encoding="utf-8")
    ids = json.loads(run_llama_cpp("llama-tokenize", "-m", tmp_path / "model.gguf", "-f", tmp_path / "text", "--ids"))
    expected = tokenizer.encode(text).ids
    # The export never appends an end token, which llama.cpp would append to each prompt.
    assert ids == (expected[:-1] if style == "llama-3" else expected)


def convert_to_gguf(model, name="model.gguf"):
    run_cli_json("export", model, "--format", "gguf", "--out", model.parent / name)
    return model.parent / name


def read_metadata(file):
    return {name: field.contents() for name, field in GGUFReader(file).fields.items()}


def test_llama_cpp_stops_at_every_stop_token(tmp_path):
    save_model("llama-2", model := tmp_path / "model", vocab_size=260)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<|reply_end|>", "<|call_end|>", "<|other_end|>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    update_json(model / "generation_config.json", eos_token_id=[256, 257, 258])
    command = [Path(os.environ["ESPALIER_LLAMA_CPP"], "llama-tokenize"), "-m", convert_to_gguf(model), "-p", "a"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert sorted(re.findall(r"EOG token +=? (\d+)", log)) == ["256", "257", "258"]

    update_json(model / "generation_config.json", eos_token_id=[256, 257, 258, 259])
    assert "eos_token_id has 4 stop tokens" in get_rejection_message(
        "export", model, "--format", "gguf", "--out", tmp_path / "out"
    )


def test_tokenizer_that_appends_eos_still_generates(tmp_path):
    save_model("llama-2", model := tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 256)]
    )
    tokenizer.save(str(model / "tokenizer.json"))
    output = run_llama_cpp(
        "llama-completion", "-m", convert_to_gguf(model), "-p", "The pump", "-n", 3, "-no-cnv", "-t", 1
    )
    assert "The pump" in output


def test_sampling_defaults_and_licence(tmp_path):
    save_model("llama-2", model := tmp_path / "model")
    update_json(model / "generation_config.json", do_sample=True, temperature=0.5, top_k=20, repetition_penalty=1.25)
    (model / "README.md").write_text("---\nlanguage: en\nlicense: apache-2.0\n---\n")
    (model / "LICENSE").write_text("The terms.")
    expected = {
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.25,
        "general.license": "apache-2.0",
        "general.license.text": "The terms.",
    }
    assert read_metadata(convert_to_gguf(model)).items() >= expected.items()
    assert (convert_to_gguf(model, "directory") / "LICENSE").read_text() == "The terms."


def test_sentencepiece_steps_are_recorded_or_rejected(tmp_path):
    tokenizer = STYLES["mistral-first"]()
    save_model("llama-2", model := tmp_path / "model", vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(model / "tokenizer.json"))
    assert read_metadata(convert_to_gguf(model))["tokenizer.ggml.metaspace_prepend_scheme"] == "first"

    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer, pre_tokenizers.Digits(True)])
    tokenizer.save(str(model / "tokenizer.json"))
    assert "Digits" in get_rejection_message("export", model, "--format", "gguf", "--out", tmp_path / "out")


def test_sliding_window_within_the_context_is_rejected_before_the_run(tmp_path):
    save_model("mistral", tmp_path / "model")
    message = get_rejection_message(
        "compress", tmp_path / "model", "--project", tmp_path / "a.h5", "--target", "llama.cpp"
    )
    assert "sliding_window (7)" in message
    assert not (tmp_path / "a.h5").exists()


def test_real_model_matches_perplexity_and_chats(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    perplexity = create_evaluated_run(model, tmp_path, "--method", "gptq", "--target", "llama.cpp", count=1)
    file, dense = export_as("gguf", tmp_path) / "SmolLM2-135M-Instruct-Q4_0-92MB.gguf", export_as("dense", tmp_path)
    assert_matches_espalier(file, dense, perplexity, tolerance=0.08)

    question = "What is the capital of France?"
    chat = ["--jinja", "--conversation", "--single-turn", "--special", "--temp", 0, "--n-predict", 40, "-t", 1]
    output = run_llama_cpp("llama-completion", "--model", file, "--prompt", question, "--ctx-size", 256, *chat)
    turns = [{"role": "user", "content": question}]
    prompt = AutoTokenizer.from_pretrained(dense).apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert prompt in output
    assert "Paris" in output.partition(prompt)[2]
