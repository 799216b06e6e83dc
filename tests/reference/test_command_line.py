"""espalier-cli as scripts use it: its JSON keys, its exit codes and its signals."""

import json
import signal
import subprocess
import time

import pytest

from programs import TEXT, build_command, compress, export_dense, run_cli, run_cli_json, start_process
from tiny_models import save_model

SMALL_RUN = ["--samples", 4, "--length", 32]
METRICS = ["perplexity", "dense_perplexity", "kl", "sparsity", "bits_per_weight"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("모델 directory")
    save_model("llama-2", directory)
    return directory


@pytest.fixture
def project(tmp_path):
    return tmp_path / "내 study.h5"


def test_json_output_has_documented_keys(model, project):
    evaluated = compress(model, project, *SMALL_RUN, "--eval-count", 2)
    assert all(evaluated[metric] > 0 for metric in METRICS)
    assert evaluated["sparsity"] == pytest.approx(0.5)
    assert evaluated["seconds"]["compress"] > 0
    assert evaluated["seconds"]["evaluate"] > 0
    assert len(evaluated.pop("layers")) == 14

    unevaluated = compress(model, project, *SMALL_RUN, "--bits", 3, "--group-size", -1, "--eval-count", 0)
    assert unevaluated["recipe"]["method"] == "refined"
    assert unevaluated["recipe"]["quantization"] == {"bits": 3, "group_size": 0, "symmetric": False}
    assert unevaluated["perplexity"] is None
    assert unevaluated["seconds"]["evaluate"] is None

    newest = run_cli_json("evaluate", project, "--eval", TEXT, "--eval-count", 2)
    assert newest["tokens"] == pytest.approx(TEXT.stat().st_size, abs=1)
    assert run_cli_json("evaluate", model, "--length", 32, "--eval-count", 2)["perplexity"] == pytest.approx(
        evaluated["dense_perplexity"]
    )
    first, second = run_cli_json("runs", project)["runs"]
    assert first == evaluated
    assert (second["run"], second["state"], second["perplexity"]) == (unevaluated["run"], "done", newest["perplexity"])


def test_text_output_has_protocol_and_caveat(model, project):
    result = run_cli("compress", model, "--project", project, *SMALL_RUN, "--eval-count", 2)
    assert "%" in result.stderr
    for output in [result.stdout, run_cli("runs", project).stdout]:
        assert "Refined 50%" in output
        assert "2 x 32 tokens" in output
        assert "not comparable with published" in output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--method", "best"], "sparsegpt, gptq"),
        (["--sparsity", "50"], "below 1"),
        (["--bits", "four"], "--bits"),
        (["--method", "wanda", "--bits", "4"], "does not quantize"),
        (["--symmetric"], "add --bits"),
        (["--method", "gptq", "--group-size", "64"], "64"),
        (["--calibration", "/no/such/text"], "/no/such/text"),
        (["--device", "tpu"], "tpu"),
        (["--layers", "fc1=skip"], "matches no layer"),
        (["--layers", "q_proj"], "cannot parse the layer rule"),
        (["--size", "1kB"], "is infeasible"),
        (["--size", "1MB", "--sparsity", "0.5"], "excludes"),
        (["--frobnicate"], "--frobnicate"),
    ],
)
def test_invalid_options_exit_with_2_and_create_no_files(options, cause, model, project):
    result = run_cli("compress", model, "--project", project, "--json", *options)
    assert result.returncode == 2
    assert cause in result.stderr
    assert cause in json.loads(result.stdout)["error"]
    assert not list(project.parent.iterdir())


def test_recipe_round_trips_and_options_override_it(model, project, tmp_path):
    file = tmp_path / "recipe.json"
    saved = run_cli_json("recipe", "--out", file, "--bits", 3, "--layers", "down_proj=25%,8bits", *SMALL_RUN)
    assert json.loads(file.read_text()) == saved
    run = compress(model, project, "--recipe", file, "--bits", 5, "--group-size", "row", "--eval-count", 0)
    assert run["recipe"]["quantization"]["bits"] == 5
    assert {layer["projection"] for layer in run["layers"] if layer["sparsity"] == 0.25} == {"down_proj"}
    assert run_cli_json("recipe", project) == run["recipe"]


def test_failure_exits_with_1(model, project):
    compress_command = build_command(
        "espalier-cli", "compress", model, "--project", project, *SMALL_RUN, "--eval-count", 2
    )
    result = subprocess.run(["prlimit", "--fsize=50000", *compress_command], capture_output=True, text=True)
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert run_cli_json("runs", project)["runs"][0]["state"] == "failed"
    assert run_cli_json("resume", project)["state"] == "done"


def test_run_over_memory_limit_is_rejected_with_available_bytes(model, project, monkeypatch):
    monkeypatch.setenv("ESPALIER_MEMORY", "100kB")
    result = run_cli("compress", model, "--project", project, *SMALL_RUN)
    assert result.returncode == 2
    assert "100 kB is free" in result.stderr
    assert not project.exists()


def test_unwritable_directory_is_rejected(model):
    result = run_cli("compress", model, "--project", "/proc/study.h5", *SMALL_RUN)
    assert result.returncode == 2
    assert "/proc" in result.stderr


@pytest.fixture(scope="module")
def slow_run(tmp_path_factory):
    """Returns the arguments of a run that is long enough to interrupt, and its uninterrupted weights."""
    directory = tmp_path_factory.mktemp("slow")
    save_model("llama-2", directory / "model", hidden_size=256, intermediate_size=512, num_hidden_layers=16)
    arguments = [directory / "model", "--calibration", TEXT, "--samples", 32, "--length", 128, "--eval-count", 2]
    run_cli_json("compress", *arguments, "--project", directory / "study.h5")
    return arguments, (export_dense(directory / "study.h5", directory / "out") / "model.safetensors").read_bytes()


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_resumed_run_is_bit_identical_to_uninterrupted_run(interruption, slow_run, project, tmp_path):
    arguments, expected_weights = slow_run
    compress_command = build_command("espalier-cli", "compress", *arguments, "--project", project)
    with start_process(compress_command) as process:
        while process.poll() is None and not list(tmp_path.glob("*.runs/*/block-000.h5")):
            time.sleep(0.002)
        process.send_signal(interruption)
        _, messages = process.communicate()
    if interruption != signal.SIGKILL:
        assert process.returncode == 128 + interruption
        assert "espalier-cli resume" in messages

    (stopped,) = run_cli_json("runs", project)["runs"]
    assert stopped["state"] == "partial"
    assert 0 < stopped["finished_blocks"] < 16
    assert run_cli("export", project, "--out", tmp_path / "early").returncode == 2
    assert run_cli_json("resume", project)["perplexity"] > 0
    is_same = (export_dense(project, tmp_path / "out") / "model.safetensors").read_bytes() == expected_weights
    assert is_same
