"""Segment Anything's masks and exports, against transformers and onnxruntime."""

import json

import numpy as np
import onnx
import pytest
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.numpy import load_file

from programs import compress, run_cli, run_cli_json
from sam_models import (
    PreprocessedImage,
    compute_iou,
    create_onnx_session,
    draw_image,
    predict_espalier_mask,
    predict_onnx_box_mask,
    predict_transformers_masks,
    save_meta_checkpoint,
    save_random_sam,
)

BOX, POINT = (95, 55, 195, 145), (140, 100)
BOX_PROMPT, POINT_PROMPT = ("--box", "95,55,195,145"), ("--point", "140,100")


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sam") / "images"
    directory.mkdir()
    (directory / "notes.txt").write_text("not an image")
    return [draw_image(directory / f"{seed}.png", seed) for seed in range(4)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_random_sam(tmp_path_factory.mktemp("tiny"), "tiny")


def export_as(source, name, directory):
    run_cli_json("export", source, "--format", name, "--out", directory)
    return directory


def assert_same_masks(ours, theirs, image_path):
    for prompt, expected in zip(
        (BOX_PROMPT, POINT_PROMPT), predict_transformers_masks(theirs, image_path, BOX, POINT), strict=True
    ):
        assert 0.01 < expected.mean() < 0.99
        assert compute_iou(predict_espalier_mask(ours, image_path, *prompt), expected) >= 0.99


def test_sam_b_matches_transformers(image_paths):
    directory = snapshot_download("facebook/sam-vit-base", allow_patterns=["*.json", "*.safetensors"])
    assert_same_masks("facebook/sam-vit-base", directory, image_paths[0])


@pytest.mark.parametrize("layout", ["large", "huge"])
def test_larger_layouts_match_transformers(layout, image_paths, tmp_path):
    directory = save_random_sam(tmp_path, layout)
    assert_same_masks(directory, directory, image_paths[0])


def test_meta_checkpoint_matches_masks_and_exports_for_transformers(tiny, image_paths, tmp_path):
    (tmp_path / "meta").mkdir()
    file = save_meta_checkpoint(tiny, tmp_path / "meta/sam.pth")
    assert_same_masks(file, tiny, image_paths[0])
    for sibling_name in ["LICENSE", "README.md", "tokenizer.json"]:
        (tmp_path / "meta" / sibling_name).write_text("another model's")
    directory = export_as(file, "dense", tmp_path / "meta/directory")
    assert_same_masks(file, directory, image_paths[0])
    assert not any(b"another model's" in written.read_bytes() for written in directory.iterdir())
    kept = tmp_path / "meta/LICENSE"
    assert run_cli("segment", file, image_paths[0], *BOX_PROMPT, "--out", kept).returncode == 2
    assert kept.read_text() == "another model's"


def test_packed_export_matches_run_and_dense_export_is_weights_only(tiny, image_paths, tmp_path):
    project = tmp_path / "study.h5"
    run = compress(tiny, project, "--calibration", image_paths[0].parent, "--bits", 5)
    assert (run["standing"], run["evaluations"][0]["skipped_files"]) == ("simulated", 1)
    packed = export_as(project, "packed", tmp_path / "packed")
    assert np.array_equal(
        predict_espalier_mask(packed, image_paths[0], *BOX_PROMPT),
        predict_espalier_mask(project, image_paths[0], *BOX_PROMPT),
    )

    dense = export_as(project, "dense", tmp_path / "dense")
    assert_same_masks(dense, dense, image_paths[0])
    card = (dense / "README.md").read_text()
    assert "weights only" in card
    assert "| Box IoU |" in card
    assert f"| {run['iou_to_float']:.3f} |" not in card
    direct = load_file(dense / "model.safetensors")
    converted = load_file(export_as(packed, "dense", tmp_path / "converted") / "model.safetensors")
    assert direct.keys() == converted.keys()
    assert all(np.array_equal(direct[name], converted[name]) for name in direct)

    for source, cause in (project, "simulated"), (packed, "ONNX export does not support"):
        result = run_cli("export", source, "--format", "onnx", "--out", tmp_path / "onnx")
        assert (result.returncode, cause in result.stderr) == (2, True)


def read_int8_weights(file):
    arrays = map(onnx.numpy_helper.to_array, onnx.load(file).graph.initializer)
    return [array.astype(int) for array in arrays if array.dtype == np.int8 and array.ndim == 2]


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_onnxruntime_masks_match_espalier(bits, tiny, image_paths, tmp_path):
    source = tiny
    if bits:
        source = tmp_path / "study.h5"
        run = compress(tiny, source, "--calibration", image_paths[0].parent, "--target", "onnx", "--bits", bits)
        assert run["standing"] == "deployable"
    directory = export_as(source, "onnx", tmp_path / "onnx")
    for name in "encoder.onnx", "decoder.onnx":
        onnx.checker.check_model(directory / name, full_check=True)

    preprocessed = PreprocessedImage(tiny, image_paths[0])
    encoder = create_onnx_session(directory / "encoder.onnx", tmp_path / "optimized.onnx")
    (embedding,) = encoder.run(None, {"pixels": preprocessed.pixels.numpy()})
    mask = predict_onnx_box_mask(create_onnx_session(directory / "decoder.onnx"), preprocessed, embedding, BOX)
    # Two quantized models diverge after the first value on a rounding boundary.
    assert compute_iou(mask, predict_espalier_mask(source, image_paths[0], *BOX_PROMPT)) >= (0.95 if bits else 0.995)
    operations = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert operations.count("MatMulIntegerToFloat") == (12 if bits else 0)  # Ten layers, and two Q K^T matmuls.
    if bits == 8:
        assert len(read_int8_weights(directory / "encoder.onnx")) == 10
        for codes in read_int8_weights(directory / "encoder.onnx") + read_int8_weights(directory / "decoder.onnx"):
            # Without VNNI, the products of two adjacent weights with uint8 inputs are summed in int16.
            assert 255 * np.abs(codes[::2] + codes[1::2]).max() < 2**15


def test_unevaluated_run_accepts_evaluation_annotations(tiny, image_paths, tmp_path):
    (tmp_path / "later").mkdir()
    image_path = draw_image(tmp_path / "later/later.png", seed=99)
    width, height = Image.open(image_path).size
    image = {"id": 1, "file_name": image_path.name, "width": width, "height": height}
    triangle = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "segmentation": [[0, 0, 9, 0, 9, 9]]}
    annotations = tmp_path / "coco.json"
    annotations.write_text(json.dumps({"images": [image], "annotations": [triangle]}))
    options = ["--eval", image_path.parent, "--eval-count", 0, "--annotations", annotations]
    run = run_cli_json(
        "compress", tiny, "--project", tmp_path / "study.h5", "--calibration", image_paths[0].parent, *options
    )
    assert (run["finished_blocks"], run["evaluations"]) == (run["block_count"], [])


def test_invalid_prompts_are_rejected_with_reason(tiny, image_paths, tmp_path):
    for prompt, cause in [
        ((), "needs a box or a point"),
        (("--box", "1,2,3"), "X0,Y0,X1,Y1"),
        (("--box", "50,50,10,10"), "top left"),
        (("--point", "900,10"), "outside the image"),
    ]:
        result = run_cli("segment", tiny, image_paths[0], *prompt, "--out", tmp_path / "mask.png")
        assert (result.returncode, cause in result.stderr) == (2, True)
    assert (
        "overwrite the input image"
        in run_cli("segment", tiny, image_paths[0], *BOX_PROMPT, "--out", image_paths[0]).stderr
    )
