"""Perplexity is within 0.5% of transformers', for real models and for their exported directories."""

import pytest

from programs import TEXT, compress, compute_transformers_perplexity, export_dense, run_cli_json

MODELS = {
    "HuggingFaceTB/SmolLM2-135M": ["--method", "wanda", "--sparsity", "0.5"],
    "openai-community/gpt2": ["--method", "rtn", "--bits", "4"],
    "distilbert/distilgpt2": ["--method", "sparsegpt", "--sparsity", "0.5"],
}
LENGTH, COUNT = 256, 3
EVAL_OPTIONS = ["--eval", TEXT, "--length", LENGTH, "--eval-count", COUNT]


@pytest.mark.parametrize("model", [*MODELS, "EleutherAI/pythia-160m"])
def test_reference_perplexity(model):
    ours = run_cli_json("evaluate", model, *EVAL_OPTIONS)["perplexity"]
    assert ours == pytest.approx(compute_transformers_perplexity(model, LENGTH, COUNT), rel=0.005)


@pytest.mark.parametrize("model", MODELS)
def test_exported_perplexity(model, tmp_path):
    calibration = TEXT.parents[1] / "LICENSE"
    run = compress(
        model, tmp_path / "study.h5", *MODELS[model], "--calibration", calibration, "--samples", 4, *EVAL_OPTIONS
    )
    out = export_dense(tmp_path / "study.h5", tmp_path / "out")
    assert run["perplexity"] == pytest.approx(compute_transformers_perplexity(out, LENGTH, COUNT), rel=0.005)
    assert run["perplexity"] > run["dense_perplexity"]


@pytest.mark.parametrize(
    "text",
    [(TEXT.parents[1] / "LICENSE").read_text(), "The pump opens the valve before each weekly test. " * 500],
    ids=["prose", "one sentence repeated"],
)
def test_default_method_is_no_worse_than_gptq_on_one_sequence(text, tmp_path):
    (file := tmp_path / "calibration.txt").write_text(text)
    options = ["--method", "refined,gptq", "--bits", 4, "--calibration", file, "--samples", 1, *EVAL_OPTIONS]
    options += ["--layers", "h.[1-5].*=skip"]
    refined, gptq = run_cli_json("sweep", "distilbert/distilgpt2", "--project", tmp_path / "study.h5", *options)["runs"]
    assert refined["kl"] <= gptq["kl"]
