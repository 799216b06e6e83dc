"""Evaluates SAM-B's recipes, given as METHOD:WEIGHT_BITS:ACTIVATION_BITS[:OPTION], and prints a Markdown table."""

import argparse

from sam_runs import quantize


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", help="project file for the runs and their cached calibration")
    parser.add_argument(
        "recipes", nargs="+", help="such as refined:4:4, refined:6:6:--static-scales or qdrop:6:6:--steps=50"
    )
    parser.add_argument("--photos", type=int, default=45, help="number of evaluation images")
    arguments = parser.parse_args()

    print(
        "| recipe | boxes | IoU to reference | worst 5% | clicks "
        "| ground-truth IoU: quantized, reference | mask AP | seconds |"
    )
    print("|---" * 8 + "|")
    for recipe in arguments.recipes:
        method, weights, activations, *options = recipe.split(":")
        options += ["--method", method, "--bits", weights, "--activation-bits", activations]
        run = quantize(arguments.project, arguments.photos, *options)
        metrics = run["evaluations"][0]
        print(
            f"| {recipe} | {metrics['prompts']} | {metrics['iou_to_float']:.3f} ± {metrics['iou_to_float_error']:.3f} "
            f"| {metrics['worst_iou_to_float']:.3f} | {metrics['click_iou_to_float']:.3f} "
            f"| {metrics['iou_to_truth']:.3f}, {metrics['float_iou_to_truth']:.3f} "
            f"| {100 * metrics['mask_ap']:.1f}, {100 * metrics['float_mask_ap']:.1f} "
            f"| {run['seconds']['compress']:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
