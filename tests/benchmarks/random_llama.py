"""A checkpoint of random weights, of Llama-2-7B's shape unless another is given."""

import json
import shutil

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM


def save_random_llama(directory, blocks, **shape):
    """One shard for each block, so that the whole model is never in memory. GPT-2's tokenizer sets the vocabulary."""
    config = LlamaConfig(
        num_hidden_layers=blocks, vocab_size=50257, dtype="bfloat16", architectures=["LlamaForCausalLM"], **shape
    )
    config.save_pretrained(directory)
    shutil.copyfile(hf_hub_download("openai-community/gpt2", "tokenizer.json"), directory / "tokenizer.json")
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    shards = {name: f"{'.'.join(name.split('.')[:3])}.safetensors" for name in shapes}
    pool = (0.02 * torch.randn(2 * max(size.numel() for size in shapes.values()))).bfloat16()

    def sample_weights(size):
        start = torch.randint(len(pool) // 2, ())
        return pool[start : start + size.numel()].view(size) + (len(size) == 1)

    for shard in set(shards.values()):
        save_file({name: sample_weights(shapes[name]) for name in shapes if shards[name] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
