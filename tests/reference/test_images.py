"""Masks and mask AP against pycocotools, key densities against SciPy, and images against Pillow."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage, signal, stats

from programs import build_command

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def run_print_photos(*arguments):
    return json.loads(subprocess.check_output(build_command("print-images", *arguments)))


def save_json(path, value):
    path.write_text(json.dumps(value))
    return path


def encode_rle(mask):
    runs = rle.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": runs["size"], "counts": runs["counts"].decode()}


def compute_run_lengths(mask):
    pixels = np.r_[0, mask.ravel(order="F")]
    return np.diff(np.r_[0, np.flatnonzero(np.diff(pixels)), mask.size]).tolist()


def make_random_segmentation(random, width, height, form):
    if form == "polygons":
        # The polygons self-intersect, repeat vertices and extend outside the image.
        corners = [random.uniform(-10, max(width, height) + 10, (random.integers(3, 9), 2)) for _ in range(2)]
        return [np.r_[each, each[-1:]].round(random.integers(3)).ravel().tolist() for each in corners]
    mask = ndimage.gaussian_filter(random.normal(size=(height, width)), 5) > 0
    return encode_rle(mask) if form == "compressed" else {"size": [height, width], "counts": compute_run_lengths(mask)}


@pytest.fixture(scope="module", params=["random", "coco"])
def annotations(request, tmp_path_factory):
    if request.param == "coco":
        path = Path(os.environ.get("ESPALIER_TEST_DATA", ""), "coco/annotations/instances_eval.json")
        if not path.exists():
            pytest.skip("ESPALIER_TEST_DATA has no coco directory")
        return path
    random = np.random.default_rng(0)
    images, instances = [], []
    for image in random.permutation(40).tolist():
        width, height = random.integers(20, 90, 2).tolist()
        images.append({"id": image, "file_name": f"{image}.jpg", "width": width, "height": height})
        for form in random.choice(["polygons", "polygons", "compressed", "crowd"], random.integers(8)):
            instance = {"id": len(instances) + 1, "image_id": image, "category_id": int(random.integers(3))}
            instance |= {"iscrowd": int(form == "crowd"), "bbox": [0, 0, width, height], "area": 1}
            instances.append(instance | {"segmentation": make_random_segmentation(random, width, height, form)})
    contents = {"info": {}, "images": images, "annotations": instances, "categories": [{"id": i} for i in range(4)]}
    return save_json(tmp_path_factory.mktemp("coco") / "instances.json", contents)


def test_masks_match_pycocotools(annotations):
    coco, printed = COCO(annotations), run_print_photos("masks", annotations)
    assert sum(map(len, printed.values())) == len(coco.anns) > 100
    for image in coco.imgs.values():
        for instance, mask in zip(coco.imgToAnns[image["id"]], printed.get(image["file_name"], []), strict=True):
            expected = coco.annToMask(instance)
            assert mask["runs"] == encode_rle(expected)["counts"]
            for rows, columns in ndimage.find_objects(expected):
                depths = ndimage.distance_transform_edt(np.pad(expected[rows, columns], 1))[1:-1, 1:-1]
                x, y = map(int, mask["inmost"])
                assert depths[y - rows.start, x - columns.start] == depths.max()


def test_mask_ap_matches_pycocotools(annotations, tmp_path):
    coco, random, results = COCO(annotations), np.random.default_rng(1), []
    for instance in coco.anns.values():
        truth = coco.annToMask(instance)
        # Misses, duplicates, wrong categories and equal scores.
        for _ in range(random.integers(3)):
            category = instance["category_id"] if random.random() < 0.9 else int(random.choice(list(coco.cats)))
            mask = encode_rle(np.roll(truth, random.integers(-2, 3, 2), (0, 1)))
            result = {"image_id": instance["image_id"], "category_id": category, "segmentation": mask}
            results.append(result | {"score": round(random.random(), 1)})
    results += [results[0]] * 110
    path = save_json(tmp_path / "results.json", results)

    evaluation = COCOeval(coco, coco.loadRes(str(path)), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0.05 < evaluation.stats[0] < 0.95
    assert run_print_photos("ap", annotations, path) == pytest.approx(evaluation.stats[0], abs=1e-12)


@pytest.mark.parametrize("modes", [[0], [-8, 8], [-8, 0, 8], [-8] * 19 + [8], [-3, -1, 2, 6, 7, 15]])
def test_density_and_peaks_match_scipy(modes, tmp_path):
    random = np.random.default_rng(2)
    samples = random.normal(random.choice(modes, 20_000)).astype(np.float32)
    samples.tofile(tmp_path / "samples")
    thresholds = [(height, distance) for height in (0, 0.002, 0.01, 0.02) for distance in (1, 10, 32, 90)]
    printed = run_print_photos("density", tmp_path / "samples", save_json(tmp_path / "thresholds.json", thresholds))

    assert (printed["low"], printed["high"]) == (samples.min(), samples.max())
    expected = stats.gaussian_kde(samples.astype(float))(np.linspace(printed["low"], printed["high"], 128))
    np.testing.assert_allclose(printed["values"], expected, rtol=1e-3, atol=1e-7)
    for (height, distance), peaks in zip(thresholds, printed["peaks"], strict=True):
        assert peaks == signal.find_peaks(expected, height=height * expected.sum(), distance=distance)[0].tolist()


def make_gradient_image():
    y, x = np.mgrid[:24, :40]
    return Image.fromarray(np.dstack([6 * x, 10 * y, 250 - 3 * (x + y)]).astype(np.uint8))


def assert_loads_as(path, expected):
    printed = run_print_photos("pixels", path)
    np.testing.assert_allclose(np.reshape(printed["pixels"], printed["shape"]), np.asarray(expected, int), atol=2)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    make_gradient_image().save(tmp_path / "turned.jpg", exif=exif)
    assert_loads_as(tmp_path / "turned.jpg", ImageOps.exif_transpose(Image.open(tmp_path / "turned.jpg")))


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        ("CMYK", "print.jpg", {}),
        ("L", "grey.jpg", {}),
        ("RGB", "progressive.jpg", {"progressive": True}),
        ("P", "palette.png", {}),
        ("1", "bits.png", {}),
        ("RGB", "scan.tif", {}),
        ("RGB", "web.webp", {"lossless": True}),
    ],
)
def test_color_conversion_matches_pillow(mode, name, options, tmp_path):
    make_gradient_image().convert(mode).save(tmp_path / name, **options)
    assert_loads_as(tmp_path / name, Image.open(tmp_path / name).convert("RGB"))
