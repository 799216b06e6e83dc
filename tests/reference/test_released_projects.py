"""Projects of every released format version load completely. Never regenerate them: add a directory per version."""

import json
import math
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file

from programs import run_cli_json
from released_projects import draw_images, export_tensors, hash_tensors, select_computed_biases

PROJECTS = sorted(Path(__file__).parents[1].glob("fixtures/*/*/study.h5"))


def select_expected_keys(actual, expected):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        return {key: select_expected_keys(actual[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [select_expected_keys(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


def parametrize_projects(kind):
    chosen = [project.parent for project in PROJECTS if kind in (None, project.parent.name)]
    assert chosen
    return pytest.mark.parametrize(
        "directory", chosen, indirect=True, ids=lambda path: f"{path.parent.name}-{path.name}"
    )


@pytest.fixture
def directory(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "project")


@parametrize_projects(None)
def test_metrics_and_weights_are_unchanged(directory):
    expected = json.loads((directory / "expected.json").read_text())
    project = directory / "study.h5"
    assert select_expected_keys(run_cli_json("runs", project)["runs"], expected["runs"]) == expected["runs"]
    for run, weights in expected["weights"].items():
        tensors = export_tensors(project, run, directory / run)
        if biases := select_computed_biases(tensors):
            expected_biases = load_file(directory / f"expected-biases-{run}.safetensors")
            for name, bias in biases.items():
                np.testing.assert_allclose(bias, expected_biases[name], rtol=0, atol=2e-6)
            tensors |= expected_biases
        assert hash_tensors(tensors) == weights
    assert run_cli_json("save-as", project, "--out", directory / "copy.h5")["left_out"] == []
    with h5py.File(directory / "copy.h5") as project_file:
        assert list(project_file["runs"]) == [run["run"] for run in expected["runs"]]


@parametrize_projects("language")
def test_language_run_reproduces_perplexity_and_partial_run_resumes(directory):
    project = directory / "study.h5"
    first = run_cli_json("runs", project)["runs"][0]
    again = run_cli_json("evaluate", project, "--run", first["run"], "--eval-count", 2)
    assert again["perplexity"] == pytest.approx(first["perplexity"], rel=1e-3)
    resumed = run_cli_json("resume", project)
    assert (resumed["state"], len(resumed["evaluations"])) == ("done", 1)


@parametrize_projects("sam")
def test_sam_run_reproduces_iou(directory):
    project, image_directory = directory / "study.h5", draw_images(directory / "photos")
    for run in run_cli_json("runs", project)["runs"]:
        again = run_cli_json("evaluate", project, "--run", run["run"], "--eval", image_directory)
        assert again["iou_to_float"] == pytest.approx(run["iou_to_float"], abs=0.01)


@parametrize_projects(None)
def test_copy_has_current_format_and_plan_of_its_layers(directory):
    run_cli_json("save-as", directory / "study.h5", "--out", directory / "copy.h5")
    with h5py.File(directory / "copy.h5") as project_file:
        runs = [run for run in project_file["runs"].values() if "layers" in run]
        assert runs
        for run in runs:
            assert (run.attrs["format_version"], run.attrs["is_plan_final"]) == (2, 1)
            recipe, layers, plan = json.loads(run.attrs["recipe"]), run["layers"][:], run["plan"][:]
            is_for_llama_cpp = recipe["target"] == "llama.cpp"
            assert list(plan["name"]) == [*layers["name"], b"embedding", b"lm_head"]
            assert list(plan["weight_format"][-2:]) == [b"q8_0" if is_for_llama_cpp else b""] * 2
            for planned, layer in zip(plan[:-2], layers, strict=True):
                tensors = run[f"block-{layer['block']:03}"][layer["name"]]
                assert (planned["weight_format"] != b"") == ("scales" in tensors)
                if "scales" in tensors:
                    bits = recipe["quantization"]["bits"]
                    assert planned["weight_format"].decode() == (f"q{bits}_0" if is_for_llama_cpp else f"int{bits}")
                    assert tensors["scales"].shape[1] * (planned["group_size"] or layer["columns"]) == layer["columns"]
                if not math.isnan(planned["sparsity"]):
                    assert planned["sparsity"] == pytest.approx(layer["sparsity"], abs=0.02)
