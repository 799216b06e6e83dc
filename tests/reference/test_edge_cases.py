"""Edge cases: float16 overflow, long contexts, decimal-comma locales and insufficient disk space."""

import math
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from programs import build_command, compress, export_dense, run_cli_json
from tiny_models import save_model

SMALL_RUN = ["--samples", 4, "--length", 32, "--eval-count", 2]


@pytest.mark.parametrize("method", ["refined", "sparsegpt"])
def test_float16_overflow_leaves_weights_and_metrics_finite(method, tmp_path):
    model = save_model("llama-2", tmp_path / "model", dtype=torch.float16)
    model.model.layers[0].post_attention_layernorm.weight.data *= 3000
    model.save_pretrained(tmp_path / "model")
    assert not model(torch.arange(32)[None]).logits.isfinite().all()

    run = compress(tmp_path / "model", tmp_path / "study.h5", "--method", method, "--sparsity", 0.5, *SMALL_RUN)
    assert math.isfinite(run["perplexity"])
    weights = load_file(export_dense(tmp_path / "study.h5", tmp_path / "out") / "model.safetensors")
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_default_sequence_length_is_capped_for_long_context(tmp_path):
    save_model("llama-2", tmp_path / "model", max_position_embeddings=131072)
    assert run_cli_json("evaluate", tmp_path / "model", "--eval-count", 1)["window_length"] == 2048
    options = ["--method", "rtn", "--samples", 1, "--eval-count", 0, "--device", "cpu"]
    assert compress(tmp_path / "model", tmp_path / "study.h5", *options)["recipe"]["calibration"]["length"] == 512


def test_results_are_independent_of_decimal_comma_locale(tmp_path, monkeypatch):
    save_model("llama-2", tmp_path / "model")
    options = ["--sparsity", 0.25, "--damping", 0.05, "--layers", "o_proj=12.5%", *SMALL_RUN]
    plain = compress(tmp_path / "model", tmp_path / "plain.h5", *options)

    subprocess.run(["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8"], check=True)
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    assert subprocess.check_output(["locale", "decimal_point"]) == b",\n"
    german = compress(tmp_path / "model", tmp_path / "german.h5", *options)
    assert [german[key] for key in ("recipe", "layers", "kl")] == [plain[key] for key in ("recipe", "layers", "kl")]


def test_insufficient_disk_space_is_rejected_before_writing(tmp_path):
    mount_command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k small "$0" && "$@"',
    ]
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run([*mount_command, disk, "true"]).returncode != 0:
        pytest.skip("this user cannot mount a file system")
    save_model("llama-2", tmp_path / "model")
    compress(tmp_path / "model", tmp_path / "study.h5", *SMALL_RUN)
    for arguments in (
        ["compress", tmp_path / "model", "--project", disk / "study.h5", *SMALL_RUN],
        ["export", tmp_path / "study.h5", "--out", disk / "out"],
    ):
        result = subprocess.run(
            [*mount_command, disk, *build_command("espalier-cli", *arguments)], capture_output=True, text=True
        )
        assert (result.returncode, "free" in result.stderr) == (2, True), result.stderr
