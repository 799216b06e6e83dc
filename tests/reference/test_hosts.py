"""Calls to Slurm commands and nvidia-smi, tested with mock scripts."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from programs import TEXT, run_cli, run_cli_json
from tiny_models import save_model

INSTALLERS = Path(__file__).parents[2] / "installers"


@pytest.fixture
def add_program(tmp_path, monkeypatch):
    (directory := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")

    def add(name, script):
        (directory / name).write_text(f'#!/bin/sh\necho "$@" >>"$0.log"\n{script}\n')
        (directory / name).chmod(0o755)
        return directory / f"{name}.log"

    return add


def test_sweep_polls_the_cluster_it_was_submitted_to(add_program, tmp_path, monkeypatch):
    save_model("llama-2", tmp_path / "model")
    sbatch_log = add_program("sbatch", 'cat >"$0.script"; echo "7;far"')
    # The task is queued at the first query, and runs before the second.
    squeue_log = add_program(
        "squeue",
        """case "$* $SQUEUE_PARTITION" in *--clusters=far\\ ) ;; *) exit 0 ;; esac
        echo "CLUSTER: far"
        if [ "$(wc -l <"$0.log")" = 1 ]; then echo 0; else SLURM_ARRAY_TASK_ID=0 sh "${0%/*}/sbatch.script" >&2; fi""",
    )
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    options = ["--slurm", "--sbatch=--clusters=far", "--sbatch=--array=0-9%2", "--samples", 2, "--eval-count", 1]
    (run,) = run_cli_json("sweep", tmp_path / "model", "--project", tmp_path / "a.h5", *options)["runs"]
    assert run["state"] == "done"
    assert len(squeue_log.read_text().splitlines()) == 2
    assert " --array=0-0%2 " in sbatch_log.read_text()


@pytest.mark.parametrize(("option", "sample_count"), [("--time=10", 32), ("--gres=gpu:1", 128), ("--gpus=1", 128)])
def test_sweeps_defaults_are_resolved_at_submission(option, sample_count, add_program, tmp_path):
    save_model("llama-2", tmp_path / "model")
    add_program("sbatch", "echo 7")
    options = ["--slurm", "--detach", f"--sbatch={option}", "--calibration", TEXT, "--sparsity", "0.3,0.5"]
    result = run_cli("sweep", tmp_path / "model", "--project", tmp_path / "a.h5", *options)
    if "no CUDA kernels" in result.stderr and sample_count == 128:
        pytest.skip("this build has no CUDA kernels")
    (plan,) = tmp_path.glob("a.runs/sweeps/*/plan.json")
    runs = json.loads(plan.read_text())["runs"]
    assert [run["recipe"]["calibration"]["samples"] for run in runs] == [sample_count] * 2


@pytest.mark.parametrize(("version", "is_accepted"), [("535.183.01", False), ("580.65.06", True)])
def test_driver_is_checked_before_the_download(version, is_accepted, add_program):
    add_program("nvidia-smi", f"echo {version}")
    script = f"source '{INSTALLERS}/prerequisites.sh'; install_environment() {{ echo downloading; }}; fetch_torch"
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    result = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, env=environment)
    assert ("downloading" in result.stdout) == is_accepted
    assert (f"driver 580 or later, and this host has {version}" in result.stderr) != is_accepted
