"""Writes a seed corpus of valid inputs for each fuzzed parser into the directory sys.argv[1]."""

import io
import json
import struct
import sys
from pathlib import Path

import safetensors.torch
import torch

TENSORS = {"a.weight": torch.ones(2, 3).t(), "b": torch.arange(4)[1:], "c": torch.ones(2, dtype=torch.bfloat16)}
PRUNED = {
    "dtype": torch.empty(0, dtype=torch.float16),
    "shape": torch.tensor([2, 8]),
    "bitmask": torch.tensor([[15], [240]], dtype=torch.uint8),
    "row_offsets": torch.tensor([0, 4]),
    "compressed": torch.ones(8, dtype=torch.float16),
}
QUANTIZED = PRUNED | {
    "compressed": torch.arange(4, dtype=torch.uint8),
    "bits": torch.tensor([4]),
    "scales": torch.ones(2, 2, dtype=torch.float16),
    "zeros": torch.ones(2, dtype=torch.uint8),
    "transposed": torch.empty(0, dtype=torch.uint8),
}
NVFP4 = {
    "dtype": torch.empty(0),
    "shape": torch.tensor([2, 16]),
    "format": torch.tensor(list(b"nvfp4"), dtype=torch.uint8),
    "compressed": torch.ones(2, 8, dtype=torch.uint8),
    "scales": torch.ones(2, 1, dtype=torch.uint8),
    "global_scale": torch.ones(1),
}
FP8 = {"weight": torch.ones(2, 130).to(torch.float8_e4m3fn), "weight_scale_inv": torch.ones(1, 2)}
STACKED_FP8 = {"up": torch.ones(2, 2, 3).to(torch.float8_e4m3fn), "up_scale_inv": torch.ones(2, 2, 1)}
MXFP4 = {"up_blocks": torch.ones(2, 2, 1, 16, dtype=torch.uint8), "up_scales": torch.ones(2, 2, 1, dtype=torch.uint8)}
BPE = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "▁": 3, "<0x20>": 4, "<u>": 5}, "merges": ["a b"]}
SPLIT = {"type": "Split", "pattern": {"Regex": r"\s+|[\p{L}[.,]]+"}, "behavior": "MergedWithPrevious"}
TOKENIZERS = [
    {
        "model": BPE,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [SPLIT, {"type": "Digits"}, {"type": "ByteLevel"}]},
        "normalizer": {"type": "NFC"},
        "added_tokens": [{"id": 6, "content": "<s>", "lstrip": True, "single_word": True}],
    },
    {
        "model": BPE | {"merges": [["a", "b"]], "byte_fallback": True, "unk_token": "<u>", "fuse_unk": True},
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"s": {"ids": [5]}},
        },
    },
]
RECIPES = [
    {
        "method": "sparsegpt",
        "sparsity": "2:4",
        "quantization": {"bits": 4, "group_size": 64, "symmetric": False},
        "layers": [{"pattern": "layers.[01].*", "skip": True}, {"pattern": "down_proj", "sparsity": 0.3, "bits": 8}],
        "calibration": {"source": "c4", "samples": 32, "length": 512, "seed": 0},
        "evaluation": {"source": "a", "count": 24, "length": 512},
    },
    {"file_size": 1000, "damping": 0.1, "mask_block": 64, "absorb": False, "target": "vllm"},
    {"quantization": {"bits": "auto"}, "file_size": 9, "embedding_format": "q4_k", "activation_format": None},
    {"method": "ptq4sam-l", "sam": {"activation_bits": 4, "peak_height": 0.02, "peak_distance": 3, "steps": 5}},
]


def serialize_pickle(zipped):
    file = io.BytesIO()
    torch.save(TENSORS, file, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def serialize_packed_layer(layer):
    return safetensors.torch.save({f"layer.{name}": tensor for name, tensor in layer.items()})


def serialize_gguf(tensor_type):
    string_array = struct.pack("<Q1sIIQQ2s", 1, b"k", 9, 8, 1, 2, b"ab")
    tensor = struct.pack("<Q1sIQQIQ", 1, b"w", 2, 256, 1, tensor_type, 0)
    return (struct.pack("<4sIQQ", b"GGUF", 3, 1, 1) + string_array + tensor).ljust(1200, b"\0")


INPUTS = {
    "gguf": [serialize_gguf(tensor_type) for tensor_type in [0, 7, 12, 23]],
    "safetensors": [safetensors.torch.save({name: tensor.contiguous() for name, tensor in TENSORS.items()})],
    "pickle": [serialize_pickle(zipped=True), serialize_pickle(zipped=False)],
    "packed": [serialize_packed_layer(layer) for layer in [PRUNED, QUANTIZED, NVFP4, FP8, STACKED_FP8, MXFP4]],
    "tokenizer": [json.dumps(description).encode() for description in TOKENIZERS],
    "recipe": [json.dumps(recipe).encode() for recipe in RECIPES],
    "masks": [b"\x02\x03123", b"\x08\x08P2", b"\x04\x04222026"],
}

for parser, inputs in INPUTS.items():
    Path(sys.argv[1], parser).mkdir(parents=True)
    for index, data in enumerate(inputs):
        Path(sys.argv[1], parser, str(index)).write_bytes(data)
