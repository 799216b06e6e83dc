#!/usr/bin/env bash
# Usage: run [PROGRAM ARGUMENT...]
# Starts one program of bin/ or, with no arguments, the engine's tests on the GPU and then both benchmarks.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
torch=$("${PYTHON:-python3}" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
export LD_LIBRARY_PATH=$torch/lib:$torch/../nvidia/cu13/lib:$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export ESPALIER_PYTHON=${PYTHON:-python3}
(($# == 0)) || exec "$here/bin/$1" "${@:2}"
"$here/bin/engine-tests" --gtest_filter='*/cuda' --gtest_brief=1
"$here/bin/block-bench"
"$here/bin/sam-bench"
