"""Times llm-compressor's GPTQ on a GPU, for one block of Llama-2-7B's shape with 128 x 2048 tokens.

A block's time is the difference between a deep and a shallow model, after a warm-up, to exclude start-up.
It needs nothing of Espalier's: run it in an environment of its own, after `pip install llmcompressor==0.16.0`.
"""

import tempfile
from importlib.metadata import version

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from llm_compressor_run import measure_compression_seconds

SETTINGS = {
    "its defaults": {},
    "batches of 8, kept on the GPU": {"batch_size": 8, "sequential_offload_device": "cuda"},
}


def measure_run_seconds(blocks, samples=128, **options):
    config = LlamaConfig(vocab_size=256, num_hidden_layers=blocks, hidden_size=4096, intermediate_size=11008)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), pad_token="<pad>")
    tokens = np.random.default_rng(0).integers(256, size=(samples, 2048))
    # llm-compressor reads the configuration again from disk.
    with tempfile.TemporaryDirectory() as config.name_or_path:
        config.save_pretrained(config.name_or_path)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        return measure_compression_seconds(model, tokenizer, tokens, "4-bit", group_size=128, **options)


if __name__ == "__main__":
    print(f"llm-compressor {version('llmcompressor')} on {torch.cuda.get_device_name()}")
    for name, options in SETTINGS.items():
        measure_run_seconds(1, samples=8, **options)
        shallow, deep = measure_run_seconds(1, **options), measure_run_seconds(4, **options)
        print(f"{name}: {(deep - shallow) / 3:.2f} s per block", flush=True)
