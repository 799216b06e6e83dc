"""Sweeps on a real Slurm."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from programs import TEXT, build_command, run_cli, run_cli_json, start_process
from slurm_cluster import get_command_output, run_cluster, wait_until
from tiny_models import save_model

pytestmark = pytest.mark.skipif(not shutil.which("slurmctld"), reason="slurmctld, slurmd and munge are not installed")
SMALL_RUN = ["--samples", 4, "--length", 32, "--eval-count", 2]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with run_cluster(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("it's a 모델")
    save_model("llama-2", directory, hidden_size=256, intermediate_size=512, num_hidden_layers=12)
    return directory


def start_sweep(model, project, *options):
    return start_process(
        build_command("espalier-cli", "sweep", model, "--project", project, "--slurm", "--json", *options)
    )


def test_tasks_share_the_cache_and_requeued_task_resumes(model, tmp_path):
    project = tmp_path / "100% 내 study.h5"
    options = ["--sparsity", "0.4,0.6", "--samples", 16, "--length", 64, "--eval-count", 2]
    with start_sweep(model, project, *options, "--sbatch=--time=10") as sweep:
        (run_id_file,) = wait_until("the first task", lambda: list(tmp_path.glob("*.runs/sweeps/*/task-0.run")))
        (shared,) = wait_until("the shared cache", lambda: list(tmp_path.glob("*.runs/cache/*/block-011.h5")))
        first_written = shared.stat().st_mtime_ns
        wait_until("its first block", (project.with_suffix(".runs") / run_id_file.read_text() / "block-000.h5").exists)
        task = (run_id_file.parent / "open").read_text() + "_0"
        subprocess.run(["scontrol", "requeue", task], check=True)
        wait_until(
            "the requeue", lambda: get_command_output("squeue", "--noheader", "--format=%t", "--job", task) == "PD"
        )
        subprocess.run(["scontrol", "update", f"JobId={task}", "StartTime=now"], check=True)
        output, messages = sweep.communicate(timeout=300)
    assert sweep.returncode == 0, messages

    assert "blocks are saved" in (run_id_file.parent / "task-0.log").read_text()
    assert shared.stat().st_mtime_ns == first_written
    assert len(run_cli_json("runs", project)["runs"]) == 2
    local = run_cli_json("sweep", model, "--project", tmp_path / "local.h5", *options)["runs"]
    assert [run["perplexity"] for run in json.loads(output)["runs"]] == [run["perplexity"] for run in local]


def test_failure_shows_its_log(model, tmp_path):
    result = run_cli(
        "sweep", model, "--project", tmp_path / "a.h5", "--slurm", "--device", "cuda:99", *SMALL_RUN, "--json"
    )
    assert result.returncode == 1
    (run,) = json.loads(result.stdout)["runs"]
    assert "task-0.log" in run["failure"]
    assert "cannot use cuda:99" in run["failure"]


def test_sbatch_error_is_propagated(model, tmp_path):
    result = run_cli("sweep", model, "--project", tmp_path / "a.h5", "--slurm", "--sbatch=--partition=none", *SMALL_RUN)
    assert result.returncode == 2
    assert "invalid partition" in result.stderr.lower()


@pytest.mark.parametrize(("interruption", "is_still_queued"), [(signal.SIGINT, False), (signal.SIGHUP, True)])
def test_only_ctrl_c_cancels_the_array(interruption, is_still_queued, model, tmp_path):
    with start_sweep(model, tmp_path / "a.h5", "--sbatch=--hold", "--calibration", TEXT, *SMALL_RUN) as sweep:
        name = next(line for line in sweep.stderr if "scancel" in line).split("=")[1].strip()
        sweep.send_signal(interruption)
        sweep.communicate()
    assert bool(get_command_output("squeue", "--noheader", "--name", name)) == is_still_queued


def test_gui_submits_polls_and_cancels():
    arguments = build_command("gui-tests", "--gtest_filter=Cluster*")
    result = subprocess.run(arguments, env=os.environ | {"ESPALIER_TEST_CLUSTER": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "SKIPPED" not in result.stdout
