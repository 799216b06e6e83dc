"""Compares `refined` with llm-compressor's GPTQ in NVFP4 and MXFP4, on the same tokens. `import` scores the peer."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from compare_llm_compressor import save_tokens
from espalier_cli import add_common_arguments, get_data_options, run_cli_json


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with another llm-compressor release")
    arguments = parser.parse_args()

    print("| format | llm-compressor's KL | Espalier's | reduction |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        project, tokens = Path(name, "study.h5"), Path(name, "tokens.npz")
        for weight_format in arguments.formats:
            options = ["--project", project, "--weight-format", weight_format, *get_data_options(arguments)]
            ours = run_cli_json("compress", arguments.model, *options)
            save_tokens(arguments, project, ours, tokens)
            script, export = Path(__file__).with_name("llm_compressor_run.py"), Path(name, weight_format)
            command = [arguments.peer_python, script, arguments.model, weight_format, "float32", tokens, export]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=name)
            theirs = run_cli_json("import", project, export)
            reduction = 1 - ours["kl"] / theirs["kl"]
            print(f"| {weight_format} | {theirs['kl']:.4f} | {ours['kl']:.4f} | {reduction:.0%} |", flush=True)


if __name__ == "__main__":
    main()
