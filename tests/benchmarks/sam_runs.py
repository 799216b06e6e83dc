"""Shared helpers of the Segment Anything benchmarks."""

import os
from pathlib import Path

from espalier_cli import run_cli_json

MODEL = "facebook/sam-vit-base"


def get_coco_path(name):
    return Path(os.environ["ESPALIER_TEST_DATA"], "coco", name)


def quantize(project, image_count, *options):
    """Calibrates on 32 images with generated prompts, and evaluates the annotated boxes of `image_count` others."""
    return run_cli_json(
        *["compress", MODEL, "--project", project, "--calibration", get_coco_path("calib"), *options],
        *[
            "--eval",
            get_coco_path("eval"),
            "--eval-count",
            image_count,
            "--annotations",
            get_coco_path("annotations/instances_eval.json"),
        ],
    )
