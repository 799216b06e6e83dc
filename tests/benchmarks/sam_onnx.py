"""Compares SAM-B's W8A8 export with the float export and onnxruntime's own static quantizer, all in onnxruntime."""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from onnxruntime.quantization.calibrate import CalibraterBase

from espalier_cli import run_cli_json
from sam_runs import MODEL, get_coco_path, quantize

sys.path.append(str(Path(__file__).parents[1] / "reference"))
from sam_models import PreprocessedImage, compute_iou, create_onnx_session, predict_onnx_box_mask  # noqa: E402


class Feeds(CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def load_annotated_images(split, count):
    """Yields each image with its boxes."""
    annotations = json.loads(get_coco_path(f"annotations/instances_{split}.json").read_text())
    for image in sorted(annotations["images"], key=lambda image: image["file_name"])[:count]:
        boxes = [
            each["bbox"]
            for each in annotations["annotations"]
            if each["image_id"] == image["id"] and not each["iscrowd"]
        ]
        yield (
            PreprocessedImage(MODEL, get_coco_path(split) / image["file_name"]),
            [(x, y, x + w, y + h) for x, y, w, h in boxes],
        )


def quantize_matmuls(source, destination, feeds):
    """Quantizes the weight matmuls with per-channel scales, as Espalier does. Attention is_still_queued in float."""
    model = onnx.load(source)
    weights = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2}
    matmuls = [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    for node in matmuls:
        node.name = node.output[0]
    select_all = CalibraterBase.select_tensors_to_calibrate

    # By default the calibrator also keeps every attention matrix, and exceeds 24 GB.
    def select_inputs(calibrator, graph):
        names, descriptions = select_all(calibrator, graph)
        return names & {node.input[0] for node in matmuls}, descriptions

    with patch.object(CalibraterBase, "select_tensors_to_calibrate", select_inputs):
        quantize_static(
            model,
            destination,
            Feeds(feeds),
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=[node.name for node in matmuls],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QUInt8,  # Signed bytes would saturate on a processor without VNNI.
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )


def quantize_in_onnxruntime(source, directory, samples):
    directory.mkdir()
    images = list(load_annotated_images("calib", samples))
    pixels = [{"pixels": preprocessed.pixels.numpy()} for preprocessed, _ in images]
    encoder = create_onnx_session(source / "encoder.onnx")
    embeddings = [encoder.run(None, feed)[0] for feed in pixels]
    prompts = [
        {"embedding": embedding, "points": preprocessed.scale_points(box).numpy(), "labels": np.array([2, 3])}
        for embedding, (preprocessed, boxes) in zip(embeddings, images, strict=True)
        for box in boxes
    ]
    for name, feeds in ("encoder.onnx", pixels), ("decoder.onnx", prompts):
        quantize_matmuls(source / name, directory / name, feeds)


def print_metrics(directories, image_count):
    """The first directory is the reference. Models are interleaved, so that system load affects all equally."""
    sessions = {
        title: [create_onnx_session(directory / f"{part}.onnx") for part in ("encoder", "decoder")]
        for title, directory in directories.items()
    }
    seconds, masks = defaultdict(list), defaultdict(list)
    for preprocessed, boxes in load_annotated_images("eval", image_count):
        for title, (encoder, decoder) in sessions.items():
            start = time.perf_counter()
            (embedding,) = encoder.run(None, {"pixels": preprocessed.pixels.numpy()})
            seconds[title].append(time.perf_counter() - start)
            masks[title] += [predict_onnx_box_mask(decoder, preprocessed, embedding, box) for box in boxes]

    print("| model | MB | encoder, seconds | boxes | IoU to reference |\n|---|---|---|---|---|")
    reference = next(iter(masks.values()))
    for title, directory in directories.items():
        size = sum(file.stat().st_size for file in directory.glob("*.onnx")) / 1e6
        mean_iou = mean(map(compute_iou, masks[title], reference))
        print(f"| {title} | {size:.0f} | {median(seconds[title]):.2f} | {len(reference)} | {mean_iou:.3f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", help="project file for the W8A8 run")
    parser.add_argument("--photos", type=int, default=45, help="number of evaluation images")
    parser.add_argument("--samples", type=int, default=32, help="number of calibration images")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        directories = {title: Path(name, title) for title in ("float", "Espalier", "onnxruntime")}
        quantize(arguments.project, 0, "--target", "onnx", "--samples", arguments.samples)
        run_cli_json("export", arguments.project, "--format", "onnx", "--out", directories["Espalier"])
        run_cli_json("export", MODEL, "--format", "onnx", "--out", directories["float"])
        quantize_in_onnxruntime(directories["float"], directories["onnxruntime"], arguments.samples)
        print_metrics(directories, arguments.photos)


if __name__ == "__main__":
    main()
