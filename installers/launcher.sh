#!/usr/bin/env bash
# Entry point of an installed package, installed as both espalier and espalier-cli. The packages include neither PyTorch
# nor NVIDIA's libraries, so this script locates them or, with the user's consent, downloads them.
set -euo pipefail

launcher_path=$(realpath "${BASH_SOURCE[0]}")
export ESPALIER_PROGRAMS=${launcher_path%/*}
program_name=${launcher_path##*/}
library_directory=$ESPALIER_PROGRAMS/../lib/espalier
# shellcheck source=installers/prerequisites.sh
source "$library_directory/prerequisites.sh"

# Usage: get_library_path TORCH_DIRECTORY
get_library_path() {
  echo "$1/lib:$1/../nvidia/cu${cuda_version%%.*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
}

# A CPU-only PyTorch, or one built for another CUDA version, passes the version check but leaves libraries unresolved.
is_matching_torch() {
  is_default_torch "$1" &&
    ! grep -Eq 'lib(torch|c10|cudart).*not found' \
      <<<"$(LD_LIBRARY_PATH=$(get_library_path "$1") ldd "$library_directory/$program_name")"
}

confirm_download() {
  local message="Espalier needs PyTorch $torch_version, which uses about 5 GB in $cache." answer
  if [[ ! -t 0 && $program_name == espalier ]] && command -v x-terminal-emulator >/dev/null; then
    exec x-terminal-emulator -e "$launcher_path" "$@"
  fi
  [[ -t 0 ]] ||
    die "$message Run 'espalier-cli --fetch-torch' once, or set ESPALIER_TORCH_DIR to an existing installation"
  read -rp "$message Download it now? [y/N] " answer
  [[ $answer == [yY]* ]] || die "download declined. Set ESPALIER_TORCH_DIR to use an existing PyTorch installation"
}

if ! find_torch is_matching_torch; then
  [[ ${1:-} == --fetch-torch ]] || confirm_download "$@"
  fetch_torch >&2
  is_downloaded=yes
  find_torch is_matching_torch || die "the downloaded PyTorch $torch_version is incompatible with this build"
fi
name_environment python python3 "$library_directory/requirements.txt"
if [[ ${1:-} == --fetch-torch || -n ${is_downloaded:-} ]]; then
  install_requirements python python3 "$library_directory/requirements.txt" >&2
fi
# Prefer the requirements.txt environment: PyTorch's environment has Jinja2, but may lack pyarrow.
if has_environment "$environment"; then torch_python=$environment/bin/python; fi
export ESPALIER_PYTHON=${ESPALIER_PYTHON:-$torch_python}
if [[ ${1:-} == --fetch-torch ]]; then
  say "using the PyTorch in $torch_dir"
  exit
fi
LD_LIBRARY_PATH=$(get_library_path "$torch_dir") exec "$library_directory/$program_name" "$@"
