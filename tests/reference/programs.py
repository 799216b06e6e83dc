"""Runs Espalier's programs, and evaluates a model in transformers as Espalier does."""

import json
import os
import subprocess
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

TEXT = Path(__file__).parents[2] / "resources/sample_text.txt"


def build_command(program, *arguments):
    return [Path(os.environ["ESPALIER_BIN"], program), *map(str, arguments)]


def run_cli(*arguments):
    return subprocess.run(build_command("espalier-cli", *arguments), capture_output=True, text=True, timeout=600)


def start_process(arguments):
    """Starts a process with default signal dispositions, even if the tests run under nohup."""
    pipe = subprocess.PIPE
    return subprocess.Popen(["env", "--default-signal", *arguments], stdout=pipe, stderr=pipe, text=True)


def run_cli_json(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def compress(model, project, *options):
    return run_cli_json("compress", model, "--project", project, *options)


def export_dense(project, directory):
    run_cli_json("export", project, "--format", "dense", "--out", directory)
    return directory


def run_espalier_model(directory, ids):
    """Returns the tensors that print-logits prints, by name."""
    output = subprocess.check_output(build_command("print-logits", "cpu", directory, *ids))
    return {name: torch.tensor(rows) for name, rows in json.loads(output).items()}


def get_espalier_logits(directory, ids):
    return run_espalier_model(directory, ids)["logits"]


def load_model(directory):
    is_multimodal = (
        "text_config" in json.loads((Path(directory) / "config.json").read_text())
        if Path(directory).is_dir()
        else False
    )
    loader = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model, report = loader.from_pretrained(directory, dtype=torch.float32, device_map="cpu", output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model


@torch.no_grad()
def compute_transformers_perplexity(directory, length, count):
    ids = AutoTokenizer.from_pretrained(directory).encode(TEXT.read_text(encoding="utf-8"))
    sequences = torch.tensor(ids[: length * count]).view(count, length)
    return load_model(directory)(sequences, labels=sequences).loss.exp().item()
