"""Creates the fixtures of a released format version: released_projects.py WORK_DIRECTORY OUTPUT_DIRECTORY

The path of WORK_DIRECTORY is stored in the gallery, so choose one without private information.
"""

import hashlib
import json
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import torch
from safetensors.numpy import load_file, save_file

from programs import build_command, compress, run_cli_json, start_process
from sam_models import draw_image, save_random_sam
from tiny_models import save_model

SMALL_RUN = ["--samples", 4, "--length", 32, "--eval-count", 2]


def export_tensors(project, run, directory):
    run_cli_json("export", project, "--run", run, "--format", "dense", "--out", directory)
    return load_file(directory / "model.safetensors")


def hash_tensors(tensors):
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def select_computed_biases(tensors):
    """SAM's dense export unfolds these with a BLAS product, whose last bits depend on the CPU and the LibTorch."""
    return {name: tensor for name, tensor in tensors.items() if name.endswith(".bias")}


def interrupt_after_first_block(model, project):
    finished = set(project.parent.glob("*.runs/*/block-000.h5"))
    process = start_process(
        build_command("espalier-cli", "compress", model, "--project", project, "--samples", 32, "--length", 128)
    )
    while process.poll() is None and set(project.parent.glob("*.runs/*/block-000.h5")) == finished:
        pass
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert run_cli_json("runs", project)["runs"][-1]["state"] == "partial"


def make_language_project(directory):
    model, project = directory / "model", directory / "study.h5"
    save_model("llama-3", model, dtype=torch.float16, hidden_size=32, intermediate_size=64)
    compress(model, project, "--sparsity", "2:4", *SMALL_RUN)
    run_cli_json("annotate", project, "--name", "첫 run")
    run_cli_json("damage", project)
    compress(
        model, project, "--method", "sparsegpt", "--sparsity", 0.5, "--bits", 4, "--layers", "o_proj=skip", *SMALL_RUN
    )
    compress(model, project, "--method", "rtn", "--target", "llama.cpp", *SMALL_RUN)
    compress(model, project, "--method", "wanda", *SMALL_RUN)
    run_cli_json("delete", project, "--run", run_cli_json("runs", project)["runs"][-1]["run"], "--only-weights")
    interrupt_after_first_block(model, project)


def make_experts_project(directory):
    model = directory / "model"
    save_model("granite-moe", model, dtype=torch.float16, hidden_size=32, intermediate_size=32, num_local_experts=4)
    compress(model, directory / "study.h5", "--expert-sparsity", 0.25, "--bits", 4, *SMALL_RUN)


def draw_images(directory):
    directory.mkdir()
    for seed in range(8):
        draw_image(directory / f"{seed}.png", seed)
    return directory


def make_sam_project(directory):
    model, image_directory = save_random_sam(directory / "model", "tiny"), draw_images(directory / "photos")
    for method in ["refined", "ptq4sam-s"]:
        compress(model, directory / "study.h5", "--calibration", image_directory, "--method", method, "--bits", 8)


def write_fixture(work, directory):
    """Extracts an archive next to a copy of the model, and restores the files that it omits as private."""
    run_cli_json("archive", work / "study.h5", "--out", work / "study.zip")
    with zipfile.ZipFile(work / "study.zip") as archive:
        archive.extractall(directory)
    shutil.copytree(work / "model", directory / "model")
    for file in work.glob("study.runs/2*/*.h5"):
        if not (copy := directory / file.relative_to(work)).exists():
            shutil.copy(file, copy)

    project = directory / "study.h5"
    runs = run_cli_json("runs", project)["runs"]
    for run in runs:
        del run["model"]
    complete = [run["run"] for run in runs if run["state"] == "done" and run["has_weights"]]
    weights = {}
    for run in complete:
        tensors = export_tensors(project, run, work / run)
        weights[run] = hash_tensors(tensors)
        if biases := select_computed_biases(tensors):
            save_file(biases, directory / f"expected-biases-{run}.safetensors")
    (directory / "expected.json").write_text(json.dumps({"runs": runs, "weights": weights}, indent=1) + "\n")


if __name__ == "__main__":
    work, destination = map(Path, sys.argv[1:])
    makers = {"language": make_language_project, "experts": make_experts_project, "sam": make_sam_project}
    for name, make in makers.items():
        make(work / name)
        write_fixture(work / name, destination / name)
