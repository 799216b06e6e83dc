#!/usr/bin/env bash
# Runs compare_llm_compressor.py in an environment of its own, as llm-compressor pins other versions than the tests use.
set -euo pipefail
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=installers/prerequisites.sh
source "$here/../../installers/prerequisites.sh"

install_torch is_usable_torch
install_beside_torch bench "$here/requirements.txt"
exec "$environment/bin/python" "$here/compare_llm_compressor.py" "$@"
