"""h5py and h5dump read a project with no plugin, in the way that docs/formats.md describes."""

import json
import subprocess

import h5py
import numpy as np
import pytest
import torch

from programs import compress, export_dense, load_model
from tiny_models import save_model

LAYER = "model.layers.1.mlp.down_proj"


def decode_weights(layer, rows, columns, dtype):
    mask = np.unpackbits(layer["mask"][:], axis=1, count=columns, bitorder="little").astype(bool)
    weights = np.zeros((rows, columns), np.float32)
    if "values" in layer:
        weights[mask] = layer["values"][:]
    else:
        group = columns // layer["scales"].shape[1]
        scales, zeros = (layer[name][:].astype(np.float32).repeat(group, axis=1) for name in ("scales", "zeros"))
        weights = (layer["codes"][:] - zeros) * scales
    return torch.from_numpy(weights).to(dtype).float()


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, []), (torch.float16, []), (torch.bfloat16, ["--bits", 4])]
)
def test_h5py_recovers_the_exported_weights(dtype, options, tmp_path):
    save_model("llama-2", tmp_path / "model", dtype=dtype)
    project = tmp_path / "study.h5"
    reply = compress(tmp_path / "model", project, "--sparsity", "2:4", *options, "--samples", 8, "--length", 32)
    exported = load_model(export_dense(project, tmp_path / "out")).get_parameter(LAYER + ".weight")

    with h5py.File(project) as project_file:
        run = project_file["runs"][reply["run"]]
        assert run.attrs["state"] == "done"
        assert json.loads(run.attrs["recipe"]) == reply["recipe"]
        assert run["calibration_tokens"].shape == (8, 32)
        assert list(run["layers"]["error"]) == [layer["error"] for layer in reply["layers"]]
        assert torch.equal(decode_weights(run["block-001"][LAYER], *exported.shape, dtype), exported)

    directory = tmp_path / "study.runs" / reply["run"]
    with h5py.File(directory / "notes.h5") as notes:
        assert notes["evaluations"][0]["perplexity"] == reply["perplexity"]
    for file in [project, *directory.glob("*.h5")]:
        assert subprocess.run(["h5dump", file], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE).stderr == b""
