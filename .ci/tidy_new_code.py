"""Runs clang-tidy on the sources that changed in the day before HEAD's commit, or whose headers did.

Run it from the repository's root, on a finished build. Given sources, it checks only those:
tidy_new_code.py BUILD_DIRECTORY [SOURCE...]

Most of the time goes to LibTorch's and Qt's headers, so sources with equal flags are checked as one translation unit.

A source that passed is not checked again until it, a header of the project that it reads, or its command changes.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

SECONDS_IN_A_DAY = 24 * 60 * 60
# Earlier versions also search the system's headers, which takes three times as long.
CLANG_TIDY = "clang-tidy-22"
# clang cannot read the header that g++ precompiled, nor its omp.h.
GCC_ONLY_FLAGS = re.compile(
    r" -fopenmp| -munroll-only-small-loops| -W(invalid-pch|no-subobject-linkage)"
    r"| -include (\"[^\"]*cmake_pch\.hxx\"|\S*cmake_pch\.hxx)"
)
OUTPUT_AND_SOURCE_FLAGS = re.compile(r" -o .* -c .*")
ERROR_LOCATION = re.compile(r"^(.+?):(\d+):\d+: (?:fatal )?error: ", re.MULTILINE)
UNITY_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
MAX_BATCH_SIZE = 24
VERDICT_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "espalier/clang-tidy")


def read_output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def read_git_paths(*arguments: str) -> set[Path]:
    return {Path(name).resolve() for name in read_output("git", *arguments).splitlines() if name}


def list_changed_files() -> set[Path]:
    since = int(read_output("git", "log", "-1", "--format=%ct")) - SECONDS_IN_A_DAY
    committed = read_git_paths("log", f"--since=@{since}", "--format=", "--name-only")
    return committed | read_git_paths("diff", "HEAD", "--name-only")


def read_dependencies(build: Path) -> dict[Path, set[Path]]:
    """Return the files that the translation unit of each source reads.

    Ninja lists each object file, then all that the compiler read for it.
    """
    dependencies: dict[Path, set[Path]] = {}
    for paragraph in read_output("ninja", "-C", build, "-t", "deps").split("\n\n"):
        inputs = {Path(os.path.normpath(build / line.strip())) for line in paragraph.splitlines()[1:]}
        dependencies |= {path: inputs for path in inputs if path.suffix == ".cpp"}
    return dependencies


def list_compile_commands(build: Path) -> dict[Path, str]:
    """Return the command of each source. A source in a unity build has that of its translation unit."""
    commands: dict[Path, str] = {}
    for entry in json.loads((build / "compile_commands.json").read_bytes()):
        unit = Path(entry["file"])
        sources = UNITY_INCLUDE.findall(unit.read_text()) if unit.parent.name == "Unity" else [unit]
        commands |= {Path(source): entry["command"] for source in sources}
    return commands


@cache
def hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cache
def get_tidy_version() -> str:
    return read_output(CLANG_TIDY, "--version")


def compute_verdict_key(command: str, inputs: set[Path]) -> str:
    """Hash all that decides a verdict, apart from the path of the checkout. `inputs` are the tracked files read."""
    contents = [f"{path} {hash_file(path)}" for path in sorted(inputs | {Path(".clang-tidy").resolve()})]
    description = "\n".join([get_tidy_version(), command, *contents]).replace(str(Path.cwd()), "")
    return hashlib.sha256(description.encode()).hexdigest()


@cache
def get_library_flag(compiler: str) -> str:
    """Left alone, clang would read the standard library of the system's older GCC."""
    library = Path(read_output(compiler, "-print-libgcc-file-name").strip())
    return f"--gcc-install-dir={shlex.quote(str(library.resolve().parent))}"


def convert_to_clang_flags(command: str) -> str:
    compiler, *flags = shlex.split(OUTPUT_AND_SOURCE_FLAGS.sub("", GCC_ONLY_FLAGS.sub("", command)))
    return f"{shlex.join(flags)} -ferror-limit=0 {get_library_flag(compiler)}"


def run_tidy(source: Path, flags: str) -> subprocess.CompletedProcess[str]:
    command = [CLANG_TIDY, "--quiet", "--config-file=.clang-tidy", str(source), "--", *shlex.split(flags)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def find_suspect_sources(sources: list[Path], flags: str) -> list[Path]:
    """Check the concatenation of `sources`. Return those with a finding, or a name that collides with an earlier one's.

    Unlike #include, concatenation keeps the checks that only examine the main file.
    """
    lines: list[str] = []
    line_sources: list[Path] = []
    for source in sources:
        includes = {line for line in lines if line.startswith("#include")}
        new_lines = [line for line in source.read_text().split("\n") if line not in includes]
        lines += new_lines
        line_sources += [source] * len(new_lines)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        print(*lines, sep="\n", file=unit, flush=True)
        result = run_tidy(Path(unit.name), flags)
    if result.returncode == 0:
        return []
    locations = ERROR_LOCATION.findall(result.stdout)
    if {file for file, _ in locations} != {unit.name}:
        return sources
    return sorted({line_sources[int(line) - 1] for _, line in locations})


def check_batch(sources: list[Path], flags: str) -> set[Path]:
    """Return the sources that fail when checked alone, and print their findings."""
    if len(sources) > 1:
        suspects = find_suspect_sources(sources, flags)
        if len(suspects) < len(sources):
            return check_batch(suspects, flags)
    failed = set()
    for source in sources:
        if (result := run_tidy(source, flags)).returncode != 0:
            print(result.stdout, flush=True)
            failed.add(source)
    return failed


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    named = {Path(name).resolve() for name in sys.argv[2:]}
    dependencies = read_dependencies(build)
    tracked = read_git_paths("ls-files")
    changed = list_changed_files()
    sources = named or {source for source, inputs in dependencies.items() if inputs & changed} & tracked
    VERDICT_CACHE.mkdir(parents=True, exist_ok=True)
    verdict_files: dict[Path, Path] = {}
    unchecked: dict[str, list[Path]] = defaultdict(list)
    for source, command in list_compile_commands(build).items():
        if source in sources:
            flags = convert_to_clang_flags(command)
            inputs = dependencies[source] & tracked | {source}
            verdict_files[source] = VERDICT_CACHE / compute_verdict_key(flags, inputs)
            if not verdict_files[source].exists():
                unchecked[flags].append(source)
    unchecked_count = sum(map(len, unchecked.values()))
    print(f"clang-tidy: {len(verdict_files)} files, of which {unchecked_count} have no cached verdict", flush=True)

    def check_and_record(batch: list[Path], flags: str) -> bool:
        failed = check_batch(batch, flags)
        for source in set(batch) - failed:
            verdict_files[source].touch()
        return not failed

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = [
            pool.submit(check_and_record, group[start : start + MAX_BATCH_SIZE], flags)
            for flags, group in unchecked.items()
            for start in range(0, len(group), MAX_BATCH_SIZE)
        ]
    return 0 if all(verdict.result() for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
