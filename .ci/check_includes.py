"""Checks that includes point one way, and that each library stays in its part of the tree."""

import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

INCLUDE = re.compile(r'^#include [<"](.+)[>"]', re.MULTILINE)
ENGINE_DIRECTORIES = ("api", "backend", "evaluation", "export", "models", "pipeline", "quantization", "solvers")
ENGINE = tuple(f"core/{directory}/" for directory in ENGINE_DIRECTORIES)
# For each pattern of an included path, the path prefixes of the files that may include it.
ALLOWED_INCLUDERS = {
    r"(ATen|c10|torch)/": ENGINE,
    r"core/(api/internal|backend|evaluation|export|kernels|models|pipeline|quantization|solvers)/": (
        *ENGINE,
        "core/kernels/",
    ),
    r"Q[A-Z]\w+$": ("app/", "views/"),
    r"qcustomplot": ("views/",),
    r"hdf5\.h": ("core/project/",),
    r"views/": ("app/gui/", "views/"),
    r"app/": ("app/",),
    r"tests/": (),
}


def get_component(path: str) -> str:
    """Return the first two directory levels of `path`."""
    return "/".join(Path(path).parent.parts[:2])


def main() -> int:
    names = subprocess.check_output(["git", "ls-files", "core", "views", "app", ":!*.txt"], text=True).splitlines()
    errors: list[str] = []
    dependencies: dict[str, set[str]] = {}
    for name in names:
        for included in INCLUDE.findall(Path(name).read_text(encoding="utf-8")):
            for pattern, prefixes in ALLOWED_INCLUDERS.items():
                if re.match(pattern, included) and not name.startswith(prefixes):
                    errors.append(f"{name} may not include {included}")
            if included in names and get_component(included) != get_component(name):
                dependencies.setdefault(get_component(name), set()).add(get_component(included))
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as cycle:
        errors.append("these directories include each other: " + ", ".join(cycle.args[1]))
    print(*errors, sep="\n", end="\n" if errors else "")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
