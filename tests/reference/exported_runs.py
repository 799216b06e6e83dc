"""Small evaluated runs, for the tests of each export format."""

import torch
from tokenizers import Tokenizer

from programs import TEXT, compress, run_cli, run_cli_json

CALIBRATION = ["--calibration", TEXT.parents[1] / "LICENSE", "--samples", 4]
LENGTH = 128


def create_evaluated_run(model, directory, *options, count=2):
    """Creates directory/study.h5, and returns the reported perplexity."""
    eval_options = ["--eval", TEXT, "--length", LENGTH, "--eval-count", count]
    return compress(model, directory / "study.h5", *CALIBRATION, *eval_options, *options)["perplexity"]


def export_as(format, directory, name=None):
    out = directory / (name or format)
    run_cli_json("export", directory / "study.h5", "--format", format, "--out", out)
    return out


def get_rejection_message(*arguments):
    result = run_cli(*arguments)
    assert result.returncode == 2, result.stderr
    return result.stderr


def load_eval_sequences(directory, count=2):
    ids = Tokenizer.from_file(str(directory / "tokenizer.json")).encode(TEXT.read_text(encoding="utf-8")).ids
    return torch.tensor(ids[: LENGTH * count]).view(count, LENGTH)


def compute_perplexity(logits, sequences):
    return (
        torch.nn.functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), sequences[:, 1:].flatten()).exp().item()
    )


def compute_relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()
