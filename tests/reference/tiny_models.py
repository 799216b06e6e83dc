"""Tiny random models of every family, saved by transformers."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

COMMON = {
    "vocab_size": 257,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
OPT = {"model_type": "opt", "ffn_dim": 96}
GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = GATED | {"intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
HYBRID = {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN_4 = HYBRID | {"hc_count": 3, "hc_lowrank": 16, "indexer_head_dim": 16, "indexer_n_heads": 2, "indexer_budget": 128}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 4}
GEMMA = GATED | SLIDING | {"head_dim": 32, "final_logit_softcapping": 3.0}
GEMMA_4 = GEMMA | {"global_head_dim": 64}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 1.5}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [1.5, 2.0, 3.0, 4.0],
}
FAMILIES = {
    "opt": OPT,
    "opt-350m": OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32},
    "gpt2": {"model_type": "gpt2"},
    "llama-2": GATED | {"model_type": "llama", "num_key_value_heads": 4},
    "llama-3": GATED | {"model_type": "llama", "rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True},
    "mistral": GATED | {"model_type": "mistral", "sliding_window": 7},
    "qwen2": GATED | {"model_type": "qwen2"},
    "qwen3": GATED | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
}
# Each has the unusual options of its family that llama.cpp also implements.
RECENT_FAMILIES = {
    "qwen3-moe": GATED | QWEN_EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3.5": HYBRID | {"model_type": "qwen3_5_text", "intermediate_size": 96},
    "qwen3.5-moe": HYBRID | SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"},
    "qwen4": QWEN_4 | {"model_type": "qwen4_text", "intermediate_size": 96, "output_gate_type": "sigmoid"},
    "qwen4-moe": QWEN_4 | SHARED_EXPERT | NGRAMS | {"model_type": "qwen4_moe_text", "norm_topk_prob": False},
    "mixtral": EXPERTS | {"model_type": "mixtral"},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 32,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "gemma4": GEMMA_4
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": SLIDING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 257,
    },
    "gemma4-moe": GEMMA_4
    | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4-unified": GEMMA_4
    | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt-oss": EXPERTS
    | SLIDING
    | {"model_type": "gpt_oss", "intermediate_size": 96, "head_dim": 32, "rope_parameters": YARN_ROPE},
    "ministral": GATED | SLIDING | {"model_type": "ministral", "head_dim": 16},
    "ministral3": GATED
    | {
        "model_type": "ministral3",
        "head_dim": 32,
        "rope_parameters": YARN_ROPE | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "lfm2": GATED | {"model_type": "lfm2", "intermediate_size": 130, "block_multiple_of": 32, "full_attn_idxs": [1]},
    "granite": GATED | GRANITE | {"model_type": "granite", "attention_bias": True, "mlp_bias": True},
    "granite-moe": EXPERTS | GRANITE | {"model_type": "granitemoe", "tie_word_embeddings": True},
    "phi3": GATED | {"model_type": "phi3", "original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE},
    "gpt-neox": {"model_type": "gpt_neox", "intermediate_size": 96},
    "bloom": {"model_type": "bloom", "hidden_size": 96, "num_attention_heads": 6},
}
MOE_FAMILIES = ["qwen3-moe", "qwen3.5-moe", "qwen4-moe", "mixtral", "gemma4-moe", "gpt-oss", "granite-moe"]
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
}
# The family of the text decoder, and the rest of the config.
MULTIMODAL_MODELS = {
    "gemma3": ("gemma3", {"vision_config": VISION | {"image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4",
        {"vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}},
    ),
    "mistral3": (
        "ministral3",
        {"vision_config": VISION | {"model_type": "pixtral", "image_size": 16, "patch_size": 4}},
    ),
    "qwen3_5_moe": ("qwen3.5-moe", {"vision_config": QWEN_VISION | {"num_position_embeddings": 16}}),
    "qwen4": ("qwen4", {"vision_config": QWEN_VISION | {"num_position_embeddings": 16}}),
}
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def save_byte_tokenizer(directory):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
    wrapped.chat_template = CHAT_TEMPLATE
    wrapped.save_pretrained(directory)


def get_config_values(family, **changes):
    # transformers modifies the nested values.
    return copy.deepcopy(COMMON | (FAMILIES | RECENT_FAMILIES)[family] | changes)


@torch.no_grad()
def save_randomized(model, directory, dtype=torch.float32, shard_size="1GB"):
    # At initialization biases are 0, norms 1 and attention uniform, which would hide bugs in all three.
    for name, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.dim() == 2 or "experts" in name else 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1)
    model.eval().to(dtype).save_pretrained(directory, max_shard_size=shard_size)
    save_byte_tokenizer(directory)
    return model


def save_model(family, directory, *, dtype=torch.float32, shard_size="1GB", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**get_config_values(family, **changes))
    return save_randomized(AutoModelForCausalLM.from_config(config), directory, dtype, shard_size)


def save_multimodal_model(model_type, directory):
    torch.manual_seed(0)
    family, values = MULTIMODAL_MODELS[model_type]
    config = AutoConfig.for_model(
        model_type, text_config=get_config_values(family, pad_token_id=0), **copy.deepcopy(values)
    )
    return save_randomized(AutoModelForImageTextToText.from_config(config), directory)


def update_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def convert_config_to_transformers_4(directory):
    config = json.loads((directory / "config.json").read_text())
    config["torch_dtype"] = config.pop("dtype")
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (directory / "config.json").write_text(json.dumps(config))


def resave_as_bin(state, directory, *, zipped=True, shards=1):
    (directory / "model.safetensors").unlink()
    if shards == 1:
        torch.save(state, directory / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        return
    files = {name: f"pytorch_model-{index % shards + 1:05}-of-{shards:05}.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in state.items() if files[name] == file}
        torch.save(part, directory / file, _use_new_zipfile_serialization=zipped)
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
