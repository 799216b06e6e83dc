"""Times transformers' float SAM-B on the CPU: the baseline for calibration. Every image costs the same."""

import time
from statistics import median

import torch
from PIL import Image
from transformers import SamModel, SamProcessor

from sam_runs import MODEL, get_coco_path

model, processor = SamModel.from_pretrained(MODEL), SamProcessor.from_pretrained(MODEL)
seconds = []
for file in sorted(get_coco_path("calib").iterdir())[:3]:
    start = time.perf_counter()
    with torch.inference_mode():
        model(**processor(Image.open(file), input_boxes=[[[50, 50, 200, 200]]], return_tensors="pt"))
    seconds.append(time.perf_counter() - start)
print(f"{median(seconds):.1f} s per image, so {32 * median(seconds):.0f} s for 32")
