"""Measures two defaults of calibration against their alternatives, by KL that transformers computes.

chat: generated chats against generated plain text, on the reference model's answers to held-out questions.
bos: sequences that start with BOS against sequences that do not, on WikiText-2 sequences that start with BOS.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import mean

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from espalier_cli import RECIPES, add_common_arguments, get_text_path, run_cli_json

QUESTION_COUNT = 48
MAX_ANSWER_TOKENS = 96


def copy_model(name, directory):
    files = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
    return Path(shutil.copytree(files, directory))


def load_model(directory):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def prepare_chat(arguments, directory):
    """Return the two models, the options of compress, and each evaluation sequence with its count of target tokens."""
    with_template, without = (copy_model(arguments.model, directory / name) for name in ("chats", "plain text"))
    (without / "chat_template.jinja").unlink(missing_ok=True)
    settings = json.loads((without / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (without / "tokenizer_config.json").write_text(json.dumps(settings))

    tokenizer = AutoTokenizer.from_pretrained(with_template, padding_side="left")
    lines = (get_text_path("").parent / "tasks/piqa.jsonl").read_text().splitlines()[:QUESTION_COUNT]
    questions = [json.loads(line)["query"].removeprefix("Question:").strip() for line in lines]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = load_model(with_template).generate(**prompts, max_new_tokens=MAX_ANSWER_TOKENS, do_sample=False)
    sequences = []
    for output, mask in zip(outputs.tolist(), prompts["attention_mask"], strict=True):
        prompt, answer = output[len(mask) - mask.sum() : len(mask)], output[len(mask) :]
        if tokenizer.eos_token_id in answer:
            answer = answer[: answer.index(tokenizer.eos_token_id) + 1]
        sequences.append((prompt + answer, len(answer)))
    return [with_template, without], [], sequences


def prepare_bos(arguments, directory):
    with_bos, without = (copy_model(arguments.model, directory / name) for name in ("BOS", "no BOS"))
    tokenizer = Tokenizer.from_file(str(with_bos / "tokenizer.json"))
    bos = json.loads((with_bos / "config.json").read_text())["bos_token_id"]
    ids = tokenizer.encode(get_text_path("wiki.test.joined.txt").read_text(), add_special_tokens=False).ids
    length = arguments.length - 1
    sequences = [([bos, *ids[index * length : (index + 1) * length]], length) for index in range(arguments.windows)]
    for model, template in ((with_bos, "BOS $A"), (without, "$A")):
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("BOS", bos)])
        tokenizer.save(str(model / "tokenizer.json"))
    return [with_bos, without], ["--calibration", get_text_path("c4_en_sample.jsonl")], sequences


@torch.no_grad()
def predict(directory, sequences):
    model = load_model(directory)
    for ids, count in sequences:
        yield model(torch.tensor([ids[:-1]]), logits_to_keep=count).logits[0].log_softmax(1)


def measure_kl(model, options, sequences, reference):
    project, export = model.with_suffix(".h5"), model.with_suffix(".export")
    run_cli_json("compress", model, "--project", project, *options, "--eval-count", 0)
    run_cli_json("export", project, "--out", export)
    pairs = zip(reference, predict(export, sequences), strict=True)
    kl = torch.cat([(expected.exp() * (expected - actual)).sum(1) for expected, actual in pairs]).mean().item()
    shutil.rmtree(export)
    return kl


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("default", choices=["chat", "bos"])
    add_common_arguments(parser, ["50%", "3-bit"])
    parser.add_argument("--methods", nargs="+", default=["refined"], help='"paper" is SparseGPT or GPTQ')
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        prepare = prepare_chat if arguments.default == "chat" else prepare_bos
        models, shared_options, sequences = prepare(arguments, Path(directory))
        reference = list(predict(models[0], sequences))
        print(f"KL on {sum(count for _, count in sequences)} tokens\n")
        print(f"| recipe | method | {models[0].name} | {models[1].name} |\n|---|---|---|---|")
        for recipe in arguments.recipes:
            for name in arguments.methods:
                method = RECIPES[recipe][1] if name == "paper" else name
                options = ["--method", method, *RECIPES[recipe][0], *shared_options]
                options += ["--samples", arguments.samples, "--length", arguments.length]
                cells = [
                    mean(
                        measure_kl(model, [*options, "--seed", seed], sequences, reference) for seed in arguments.seeds
                    )
                    for model in models
                ]
                print(f"| {recipe} | `{method}` | {cells[0]:.4f} | {cells[1]:.4f} |", flush=True)


if __name__ == "__main__":
    main()
