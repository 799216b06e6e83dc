"""Segment Anything in transformers and onnxruntime, as references for Espalier's."""

import re

import numpy as np
import onnxruntime
import torch
from PIL import Image, ImageDraw
from transformers import SamConfig, SamImageProcessorPil, SamModel

from programs import run_cli_json

# Depth, head_dim and global attention blocks. Fewer heads than in the real models keep them small.
LAYOUTS = {"tiny": (2, 16, [1]), "large": (24, 64, [5, 11, 17, 23]), "huge": (32, 80, [7, 15, 23, 31])}
IMAGE_SIZE = 256
META_NAMES = [
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"neck\.conv(\d)", lambda found: f"neck.{2 * int(found[1]) - 2}"),
    (r"neck\.layer_norm(\d)", lambda found: f"neck.{2 * int(found[1]) - 1}"),
    (r"mask_embed\.conv(\d)", lambda found: f"mask_downscaling.{3 * int(found[1]) - 3}"),
    (r"mask_embed\.layer_norm(\d)", lambda found: f"mask_downscaling.{3 * int(found[1]) - 2}"),
    (r"upscale_conv(\d)", lambda found: f"output_upscaling.{3 * int(found[1]) - 3}"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"\.layer_norm", ".norm"),
    (r"point_embed\.(\d)", r"point_embeddings.\1"),
    (r".*\.positional_embedding", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
    (r"(mlps\.\d|prediction_head)\.layers\.0", r"\1.layers.1"),
    (r"proj_in", "layers.0"),
    (r"proj_out", "layers.2"),
]


def save_random_sam(directory, layout):
    depth, head_dim, global_blocks = LAYOUTS[layout]
    encoder = {"hidden_size": 2 * head_dim, "num_attention_heads": 2, "num_hidden_layers": depth, "mlp_dim": 64}
    config = SamConfig(
        vision_config=encoder
        | {"global_attn_indexes": global_blocks, "image_size": IMAGE_SIZE, "output_channels": 64, "num_pos_feats": 32},
        prompt_encoder_config={"hidden_size": 64, "image_size": IMAGE_SIZE},
        mask_decoder_config={"hidden_size": 64, "mlp_dim": 64, "iou_head_hidden_dim": 64},
    )
    torch.manual_seed(0)
    model = SamModel(config)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data.normal_(std=parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.1)
        # Outputs that sum to zero give masks that are neither empty nor full.
        if "proj_out" in name:
            parameter.data -= parameter.data.mean(0)
    model.save_pretrained(directory)
    SamImageProcessorPil(
        size={"longest_edge": IMAGE_SIZE}, pad_size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    ).save_pretrained(directory)
    return directory


def save_meta_checkpoint(directory, file):
    tensors = {}
    for name, tensor in SamModel.from_pretrained(directory).state_dict().items():
        for pattern, replacement in META_NAMES:
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    torch.save(tensors, file)
    return file


def draw_image(file, seed):
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(90, 130, (200, 301, 3), dtype=np.uint8))
    for _ in range(6):
        left, top = random.integers(0, 220), random.integers(0, 130)
        ImageDraw.Draw(image).ellipse((left, top, left + 80, top + 60), fill=tuple(random.integers(0, 256, 3)))
    ImageDraw.Draw(image).rectangle((100, 60, 190, 140), fill=(200, 40, 30))
    image.save(file)
    return file


def compute_iou(first, second):
    return (first & second).sum() / max(1, (first | second).sum())


def predict_espalier_mask(model, image_path, *prompt):
    file = image_path.parent.parent / "mask.png"
    run_cli_json("segment", model, image_path, *prompt, "--out", file, "--overwrite")
    return np.array(Image.open(file).convert("L")) > 0


class PreprocessedImage:
    """An image preprocessed by transformers, with the postprocessing from logits to a mask."""

    def __init__(self, directory, image_path):
        self.processor = SamImageProcessorPil.from_pretrained(directory)
        self.inputs = self.processor(Image.open(image_path).convert("RGB"), return_tensors="pt")
        self.pixels = self.inputs["pixel_values"]

    def scale_points(self, numbers):
        scale = (self.inputs["reshaped_input_sizes"][0] / self.inputs["original_sizes"][0]).flip(0)
        return torch.tensor(numbers, dtype=torch.float32).view(-1, 2) * scale

    def postprocess_mask(self, logits):
        sizes = self.inputs["original_sizes"], self.inputs["reshaped_input_sizes"]
        return self.processor.post_process_masks([torch.as_tensor(logits)[None, None]], *sizes)[0][0, 0].numpy()


@torch.no_grad()
def predict_transformers_masks(directory, image_path, box, point):
    model, report = SamModel.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    preprocessed = PreprocessedImage(directory, image_path)
    embedding = model.get_image_embeddings(preprocessed.pixels)
    prompts = (
        {"input_boxes": preprocessed.scale_points(box).view(1, 1, 4)},
        {"input_points": preprocessed.scale_points(point).view(1, 1, 1, 2)},
    )
    outputs = [model(image_embeddings=embedding, multimask_output=False, **prompt) for prompt in prompts]
    return [preprocessed.postprocess_mask(output.pred_masks[0, 0, 0]) for output in outputs]


def create_onnx_session(file, optimized_file=None):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(optimized_file or "")
    return onnxruntime.InferenceSession(file, options)


def predict_onnx_box_mask(decoder, preprocessed, embedding, box):
    feeds = {"embedding": embedding, "points": preprocessed.scale_points(box).numpy(), "labels": np.array([2, 3])}
    return preprocessed.postprocess_mask(decoder.run(["logits"], feeds)[0][0])
