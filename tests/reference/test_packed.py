"""The packed export, unpacked with NumPy as docs/exports.md describes it or by Espalier, is the dense export."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from exported_runs import CALIBRATION, LENGTH, create_evaluated_run, export_as
from programs import TEXT, compress, export_dense, run_cli_json
from tiny_models import save_model


def unpack_codes(stream, bits, count):
    planes = np.unpackbits(stream.numpy(), count=count * bits, bitorder="little").reshape(count, bits)
    return torch.from_numpy(np.packbits(planes, axis=1, bitorder="little")[:, 0]).float()


def unpack_layer(part):
    dtype = part["dtype"].dtype
    rows, columns = part["shape"].tolist()
    keep = torch.ones(rows, columns, dtype=torch.bool)
    if "bitmask" in part:
        keep = torch.from_numpy(np.unpackbits(part["bitmask"].numpy(), axis=1, count=columns, bitorder="little")).bool()
        assert torch.equal(part["row_offsets"], keep.sum(1).cumsum(0) - keep.sum(1))
    if "bits" not in part:
        return torch.zeros(rows, columns, dtype=dtype).masked_scatter(keep, part["compressed"])

    bits, scales = part["bits"].item(), part["scales"].float().unsqueeze(2)
    codes = torch.zeros(rows, columns).masked_scatter(keep, unpack_codes(part["compressed"], bits, keep.sum().item()))
    zeros = unpack_codes(part["zeros"], bits, scales.numel()).view_as(scales) if "zeros" in part else 2 ** (bits - 1)
    return (((codes.view(rows, scales.shape[1], -1) - zeros) * scales).view(rows, columns) * keep).to(dtype)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama-2", ["--sparsity", "0.6", "--layers", "k_proj=skip", "--layers", "v_proj=1%"]),
        ("llama-2", ["--bits", 3, "--layers", "up_proj=7bits"]),
        ("llama-2", ["--method", "sparsegpt", "--sparsity", "2:4", "--bits", 5, "--symmetric"]),
        ("llama-3", ["--target", "llama.cpp"]),
        ("gpt2", ["--sparsity", "0.7", "--bits", 8, "--group-size", "row"]),
    ],
)
def test_packed_export_is_lossless_and_smaller_than_dense(family, options, tmp_path):
    save_model(family, tmp_path / "model")
    project = tmp_path / "study.h5"
    compress(tmp_path / "model", project, "--samples", 4, "--length", 32, "--eval-count", 0, *options)
    size = run_cli_json("export", project, "--format", "packed", "--out", tmp_path / "packed")["bytes"]
    dense = export_dense(project, tmp_path / "dense") / "model.safetensors"
    assert size == sum(file.stat().st_size for file in (tmp_path / "packed").iterdir())
    assert (tmp_path / "packed/packed.safetensors").stat().st_size < dense.stat().st_size

    run_cli_json("export", tmp_path / "packed", "--format", "dense", "--out", tmp_path / "unpacked")
    for file in dense.parent.iterdir():
        assert (tmp_path / "unpacked" / file.name).read_bytes() == file.read_bytes(), file.name

    packed = load_file(tmp_path / "packed/packed.safetensors")
    for name, expected in load_file(dense).items():
        actual = packed.get(name)
        if actual is None:
            prefix = name.removesuffix("weight")
            part = {key.removeprefix(prefix): value for key, value in packed.items() if key.startswith(prefix)}
            actual = unpack_layer(part).T if "transposed" in part else unpack_layer(part)
        assert torch.equal(actual, expected), name


def test_packed_opens_as_a_model(tmp_path):
    save_model("qwen3", tmp_path / "model", dtype=torch.bfloat16)
    perplexity = create_evaluated_run(
        tmp_path / "model", tmp_path, "--sparsity", "0.5", "--target", "llama.cpp", "--bits", 4
    )
    packed = export_as("packed", tmp_path)
    assert run_cli_json("evaluate", packed, "--eval", TEXT, "--length", LENGTH, "--eval-count", 2)[
        "perplexity"
    ] == pytest.approx(perplexity, rel=1e-6)

    again = compress(packed, tmp_path / "again.h5", *CALIBRATION, "--method", "rtn", "--bits", 8, "--eval-count", 0)
    assert again["sparsity"] >= 0.5

    run_cli_json("export", packed, "--format", "compressed-tensors", "--out", tmp_path / "converted")
    direct = export_as("compressed-tensors", tmp_path) / "model.safetensors"
    assert (tmp_path / "converted/model.safetensors").read_bytes() == direct.read_bytes()


@pytest.mark.parametrize(
    ("options", "bits_per_weight"),
    [
        ("--method rtn --bits 4", 4 + (16 + 4) / 128),
        ("--method sparsegpt --sparsity 2:4 --bits 8", 1 + 8 / 2 + (16 + 8) / 128),
        ("--method magnitude", 1 + 16 / 2),
    ],
)
def test_packed_size_is_within_3_percent_of_theoretical(options, bits_per_weight, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    model = save_model("llama-2", tmp_path / "model", dtype=torch.bfloat16, **sizes)
    compress(tmp_path / "model", tmp_path / "study.h5", *CALIBRATION, "--eval-count", 0, *options.split())
    bits = sum(
        weight.numel() * (bits_per_weight if "proj" in name else 16) for name, weight in model.named_parameters()
    )
    assert (export_as("packed", tmp_path) / "packed.safetensors").stat().st_size == pytest.approx(bits / 8, rel=0.03)
