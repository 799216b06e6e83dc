"""An archive extracts with any zip tool into a working project, and omits private data."""

import shutil
import zipfile

import h5py
import numpy as np
import pytest

from programs import compress, export_dense, run_cli, run_cli_json
from tiny_models import save_model


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private-directory")
    save_model("llama-2", directory / "model")
    (directory / "text.txt").write_text("".join(f"Patient {number} has a secret. " for number in range(200)))
    options = ["--calibration", directory / "text.txt", "--samples", 4, "--length", 32, "--eval-count", 2]
    run = compress(directory / "model", directory / "study.h5", *options)
    run_cli_json("annotate", directory / "study.h5", "--notes", "confidential remark")
    return directory, run


def archive_and_extract(directory, destination, *options):
    run_cli_json("archive", directory / "study.h5", "--out", destination / "sent.zip", *options)
    with zipfile.ZipFile(destination / "sent.zip") as archive:
        archive.extractall(destination)
    return destination / "sent.h5", (destination / "sent.zip").read_bytes()


def get_private_markers(directory, run):
    with h5py.File(directory / "study.h5") as project_file:
        tokens = project_file["runs"][run["run"]]["calibration_tokens"][0].tobytes()
    with h5py.File(directory / "study.runs" / run["run"] / "evaluation-text.h5") as text:
        evaluated = text["tensors/tokens"][0].tobytes()
    return [tokens, evaluated, b"private-directory", b"confidential remark"]


def read_evaluation_tokens(project):
    (file,) = project.parent.glob("*.runs/*/evaluation-" + "[0-9a-f]" * 8 + "*.h5")
    with h5py.File(file) as detail:
        return detail["tables/tokens"]["text"] if "tokens" in detail["tables"] else np.array([])


def test_default_archive_has_weights_and_no_private_data(study, tmp_path):
    directory, run = study
    project, archive = archive_and_extract(directory, tmp_path)
    assert [marker for marker in get_private_markers(directory, run) if marker in archive] == []
    assert read_evaluation_tokens(project).size == 0
    assert run_cli_json("runs", project)["runs"][0]["perplexity"] == run["perplexity"]
    assert "Extract it" in run_cli("runs", tmp_path / "sent.zip").stderr

    assert str(tmp_path / "model") in run_cli("export", project, "--out", tmp_path / "theirs").stderr
    shutil.copytree(directory / "model", tmp_path / "model")
    ours, theirs = export_dense(directory / "study.h5", tmp_path / "ours"), export_dense(project, tmp_path / "theirs")
    assert (ours / "model.safetensors").read_bytes() == (theirs / "model.safetensors").read_bytes()
    assert run_cli_json("evaluate", project, "--eval-count", 2)["perplexity"] > 0


def test_private_data_and_no_weights_on_request(study, tmp_path):
    directory, run = study
    project, archive = archive_and_extract(directory, tmp_path, "--with-private-data", "--without-weights")
    assert all(marker in archive for marker in get_private_markers(directory, run))
    assert read_evaluation_tokens(project).size == 64
    assert "without its weights" in run_cli("export", project, "--out", tmp_path / "out").stderr
    assert run_cli_json("runs", directory / "study.h5")["runs"][0]["has_weights"]
    with h5py.File(project) as project_file:
        layer = project_file["runs"][run["run"]]["block-000"]["model.layers.0.mlp.up_proj"]
        assert "mask" in layer
        assert "values" not in layer
