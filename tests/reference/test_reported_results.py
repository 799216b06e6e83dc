"""Reported sizes match the exports, metrics exclude calibration data, and exports contain no local paths."""

import json
import shutil

import pytest
from PIL import Image

from exported_runs import export_as, get_rejection_message
from programs import TEXT, compress, run_cli, run_cli_json
from sam_models import draw_image, save_random_sam
from tiny_models import save_model, update_json

SMALL_RUN = ["--samples", 4, "--length", 64, "--eval-count", 2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secret-model")
    save_model("llama-2", directory, hidden_size=128, intermediate_size=256)
    return directory


@pytest.fixture(scope="module")
def sam(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sam")
    save_random_sam(directory / "model", "tiny")
    for name in ("images", "masks"):
        (directory / "data" / name).mkdir(parents=True)
    for index in range(3):
        draw_image(directory / f"data/images/{index}.png", index)
        Image.new("L", (301, 200), index).save(directory / f"data/masks/{index}.png")
    return directory


def count_bytes(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


def assert_sizes_are_real(model, export_format, options, directory):
    estimate = run_cli_json("estimate", model, *options)
    run = compress(model, directory / "study.h5", *options)
    real_bytes = count_bytes(export_as(export_format, directory))
    assert run["export_bytes"] == pytest.approx(real_bytes, rel=0.01)
    assert estimate["export_bytes"] == pytest.approx(real_bytes, rel=0.01)
    assert run["packed_bytes"] == pytest.approx(count_bytes(export_as("packed", directory, "again")), rel=0.01)
    return run, real_bytes


@pytest.mark.parametrize(
    ("options", "export_format"),
    [
        ("--sparsity 0.6 --bits 4", "packed"),
        ("--target llama.cpp --sparsity 0.5 --bits 4", "gguf"),
        ("--target vllm", "compressed-tensors"),
        ("--target transformers --sparsity 0.5", "dense"),
    ],
)
def test_export_bytes(options, export_format, model, tmp_path):
    assert_sizes_are_real(model, export_format, [*options.split(), *SMALL_RUN], tmp_path)


@pytest.mark.parametrize(
    ("options", "export_format"), [("--bits 4", "packed"), ("--method minmax", "packed"), ("--target onnx", "onnx")]
)
def test_sam_export_bytes(options, export_format, sam, tmp_path):
    options = [*options.split(), "--calibration", sam / "data/images", "--samples", 1]
    assert_sizes_are_real(sam / "model", export_format, options, tmp_path)


@pytest.mark.parametrize(("options", "bits"), [("--bits 4 --size 400kB", 4), ("--size 330kB", "auto")])
def test_size_limit_never_prunes_for_a_runtime(options, bits, model, tmp_path):
    options = ["--target", "llama.cpp", *options.split(), *SMALL_RUN]
    run, real_bytes = assert_sizes_are_real(model, "gguf", options, tmp_path)
    assert (run["sparsity"], run["recipe"]["quantization"]["bits"]) == (0, bits)
    assert real_bytes <= run["recipe"]["file_size"]


def test_infeasible_size_for_runtime_is_rejected(model, tmp_path):
    options = ["--target", "llama.cpp", "--size", "200kB"]
    assert "pruning does not shrink it" in get_rejection_message(
        "compress", model, "--project", tmp_path / "a.h5", *options
    )


def test_size_limit_prunes_only_layers_that_shrink(model, tmp_path):
    options = ["--method", "sparsegpt", "--size", "900kB", "--layers", "mlp.up_proj=2bits", *SMALL_RUN]
    layers = compress(model, tmp_path / "study.h5", *options)["layers"]
    assert {layer["projection"] for layer in layers if layer["sparsity"] == 0} == {"up_proj"}
    assert count_bytes(export_as("packed", tmp_path)) <= 900_000


def test_calibration_text_is_excluded_from_evaluation(model, tmp_path):
    (text := tmp_path / "repeats.txt").write_text(TEXT.read_text()[:300] * 8)
    options = ["--method", "rtn", "--calibration", text, "--samples", 20, "--length", 64]
    (evaluation,) = compress(model, tmp_path / "study.h5", *options)["evaluations"]
    assert evaluation["is_sample_text"]
    assert "less the calibration" in evaluation["text"]

    run_cli_json("archive", tmp_path / "study.h5", "--out", tmp_path / "sent.zip")
    shutil.unpack_archive(tmp_path / "sent.zip", tmp_path / "received")
    shutil.copytree(model, tmp_path / "received" / model.name)
    assert "overlaps the calibration data" in get_rejection_message(
        "evaluate", tmp_path / "received/sent.h5", "--eval", text
    )
    assert run_cli_json("evaluate", tmp_path / "received/sent.h5", "--eval", TEXT.parents[1] / "LICENSE")["kl"] > 0


def test_memory_check_counts_the_evaluation_text(model, tmp_path, monkeypatch):
    (text := tmp_path / "long.txt").write_text(TEXT.read_text() * 100)
    monkeypatch.setenv("ESPALIER_MEMORY", "100MB")
    options = ["--project", tmp_path / "a.h5", "--method", "rtn", "--samples", 2, "--length", 64, "--eval", text]
    assert "--eval-count" in get_rejection_message("compress", model, *options)
    assert not (tmp_path / "a.h5").exists()


def test_exports_contain_no_local_paths(model, tmp_path):
    source = shutil.copytree(model, tmp_path / "secret-model")
    update_json(source / "config.json", _name_or_path="/home/secret/base")
    update_json(source / "tokenizer_config.json", name_or_path="runs/secret", tokenizer_file="/secret/tokenizer.json")
    text = shutil.copy(TEXT, tmp_path / "secret.txt")
    compress(source, tmp_path / "study.h5", "--target", "llama.cpp", "--calibration", text, *SMALL_RUN)
    for export_format in ("dense", "compressed-tensors", "gguf", "packed"):
        for file in export_as(export_format, tmp_path).iterdir():
            assert b"secret" not in file.read_bytes(), file


def test_recipe_replaces_a_file_only_with_overwrite(tmp_path):
    (file := tmp_path / "config.json").write_text("{}")
    assert "already exists" in get_rejection_message("recipe", "--out", file)
    assert file.read_text() == "{}"
    assert run_cli_json("recipe", "--out", file, "--overwrite") == json.loads(file.read_text())


def write_annotations(file, **changes):
    images = [{"id": index, "file_name": f"images/{index}.png", "width": 301, "height": 200} for index in range(3)]
    polygon = [100, 60, 190, 60, 190, 140, 100, 140]
    annotations = [
        {"image_id": index, "category_id": 1, "bbox": [100, 60, 90, 80], "segmentation": segmentation} | changes
        for index in range(3)
        for segmentation in ([polygon], [])
    ]
    file.write_text(json.dumps({"images": images, "annotations": annotations}))
    return ["--method", "minmax", "--samples", 1, "--annotations", file]


def test_label_images_and_boxes_without_masks_are_counted(sam, tmp_path):
    options = write_annotations(tmp_path / "coco.json")
    (evaluation,) = compress(sam / "model", tmp_path / "a.h5", "--calibration", sam / "data", *options)["evaluations"]
    expected = {"photo_count": 2, "skipped_files": 3, "annotations_without_mask": 2, "prompts": 4}
    assert evaluation.items() >= expected.items()


def test_crowd_annotations_are_rejected_before_the_run(sam, tmp_path):
    options = write_annotations(tmp_path / "coco.json", iscrowd=1)
    result = run_cli("compress", sam / "model", "--project", tmp_path / "a.h5", "--calibration", sam / "data", *options)
    assert (result.returncode, "iscrowd" in result.stderr) == (2, True)
    assert not (tmp_path / "a.h5").exists()
