# shellcheck shell=bash
# Functions that install what is missing, and nothing else. setup.sh, launcher.sh and .ci/run source this file.

readonly torch_version=2.16.0
readonly min_torch_version=2.11
readonly cuda_version=13.2.2
readonly min_driver_version=580
readonly llama_cpp_version=9222
readonly cache=${XDG_CACHE_HOME:-$HOME/.cache}/espalier

say() {
  echo "espalier: $*" >&2
}

die() {
  say "$@"
  exit 1
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    command -v sudo >/dev/null || die "that needs root or sudo. Ask an administrator to install them"
    sudo "$@"
  fi
}

install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "this system has no apt, so its equivalents of these Debian packages must be installed already: $*"
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query --show --showformat='${db:Status-Abbrev}' "$package" 2>/dev/null) == ?i* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing with apt: ${missing[*]}"
  as_root env DEBIAN_FRONTEND=noninteractive dpkg --configure --pending || say "apt will try to finish that"
  as_root apt-get update || say "some package lists could not be updated"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --fix-broken --no-install-recommends "${missing[@]}"
}

has_environment() {
  [[ -x $1/bin/python && ! -e $1.unfinished ]]
}

# Usage: install_environment DIRECTORY PYTHON DESCRIPTION PIP_ARGUMENT...
# The marker outlives an interrupted install, so the next one starts from scratch.
install_environment() {
  local directory=$1 python=$2 description=$3
  shift 3
  mkdir -p "$cache"
  {
    flock 9
    has_environment "$directory" && return
    say "installing $description into $directory"
    touch "$directory.unfinished"
    "$python" -m venv --clear "$directory"
    "$directory/bin/python" -m pip install --disable-pip-version-check "$@"
    rm "$directory.unfinished"
  } 9>"$directory.lock"
}

# Usage: name_environment NAME PYTHON FILE
# Sets $environment to a directory that is named after the requirements, so that changing them makes a new one.
name_environment() {
  local hash
  hash=$({ "$2" --version; cat "$3"; } | sha256sum)
  environment=$cache/$1-${hash:0:12}
}

# Usage: install_requirements NAME PYTHON FILE
install_requirements() {
  name_environment "$@"
  install_environment "$environment" "$2" "the Python packages of $3" --requirement "$3"
}

find_torch_directory() {
  (cd / && "$1" -c 'import importlib.util; print(importlib.util.find_spec("torch").submodule_search_locations[0])') \
    2>/dev/null
}

# Usage: is_at_least MINIMUM VERSION
is_at_least() {
  printf '%s\n' "$1" "$2" | sort --version-sort --check=quiet
}

# Usage: get_torch_release TORCH_DIRECTORY
# Prints MAJOR.MINOR. LibTorch's ABI is stable only within one such release.
get_torch_release() {
  sed --quiet --regexp-extended "s/^__version__ = .([0-9]+\.[0-9]+).*/\1/p" "$1/version.py" 2>/dev/null
}

is_usable_torch() {
  [[ -f $1/lib/libtorch_cpu.so && -d $1/include ]] && is_at_least "$min_torch_version" "$(get_torch_release "$1")" &&
    is_at_least "$(get_torch_release "$1")" "${torch_version%.*}"
}

is_default_torch() {
  is_usable_torch "$1" && [[ $(get_torch_release "$1") == "${torch_version%.*}" ]]
}

# Usage: find_torch CHECK
# Sets $torch_dir, and $torch_python to an interpreter that can import it. Fails if there is none that passes the check.
find_torch() {
  local check=$1 managed=$cache/torch-$torch_version
  torch_python=python3
  if [[ -n ${ESPALIER_TORCH_DIR:-} ]]; then
    torch_dir=$(realpath --canonicalize-missing "$ESPALIER_TORCH_DIR")
    "$check" "$torch_dir" ||
      die "ESPALIER_TORCH_DIR=$torch_dir is not a compatible PyTorch package. A source build supports" \
        "$min_torch_version to ${torch_version%.*}; Espalier's packages need the CUDA ${cuda_version%%.*} build of ${torch_version%.*}"
    return
  fi
  for torch_python in "$managed/bin/python" python3; do
    [[ $torch_python == python3 ]] || has_environment "$managed" || continue
    torch_dir=$(find_torch_directory "$torch_python") && "$check" "$torch_dir" && return
  done
  return 1
}

# CUDA 13, which PyTorch's default wheels and NVIDIA's compiler use, needs a recent driver or NVIDIA's compatibility
# package on the library path.
require_driver() {
  [[ ${CUDA_VISIBLE_DEVICES-unset} != "" && ${LD_LIBRARY_PATH:-} != *compat* ]] || return 0
  local version
  version=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || return 0
  version=${version%%$'\n'*}
  [[ $version =~ ^[0-9]+ ]] && ((BASH_REMATCH[0] < min_driver_version)) || return 0
  die "CUDA ${cuda_version%%.*} needs NVIDIA's driver $min_driver_version or later, and this host has $version." \
    "Update the driver; or put NVIDIA's cuda-compat package on LD_LIBRARY_PATH; or name a CUDA 12 build of PyTorch" \
    "in ESPALIER_TORCH_DIR and a CUDA 12 nvcc in CUDACXX; or set CUDA_VISIBLE_DEVICES= to use the CPU"
}

fetch_torch() {
  require_driver
  local managed=$cache/torch-$torch_version
  if has_environment "$managed" && ! is_usable_torch "$(find_torch_directory "$managed/bin/python")"; then
    touch "$managed.unfinished"
  fi
  install_environment "$managed" python3 "PyTorch $torch_version (about 5 GB)" "torch==$torch_version"
}

# Usage: install_torch [CHECK]
install_torch() {
  local check=${1:-is_usable_torch}
  find_torch "$check" || { fetch_torch; find_torch "$check"; }
}

# Usage: install_beside_torch NAME FILE
# The environment imports the PyTorch that we link, and pip sees it too, so that it is not downloaded twice.
install_beside_torch() {
  PYTHONPATH=$(dirname "$torch_dir") install_requirements "$1-torch-$(get_torch_release "$torch_dir")" "$torch_python" "$2"
  local site_packages=("$environment"/lib/python3*/site-packages)
  dirname "$torch_dir" >"${site_packages[0]}/torch.pth"
}

# Exports CUDACXX, from NVIDIA's own wheels.
install_nvcc() {
  require_driver
  local directory=$cache/nvcc-$cuda_version toolkit
  install_environment "$directory" python3 "NVIDIA's CUDA compiler (about 400 MB)" \
    "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==$cuda_version"
  toolkit=$(echo "$directory"/lib/python3*/site-packages/nvidia/"cu${cuda_version%%.*}")
  # The wheels lack two names that nvcc and the linker look for.
  ln --symbolic --force --no-dereference lib "$toolkit/lib64"
  ln --symbolic --force "libcudart.so.${cuda_version%%.*}" "$toolkit/lib/libcudart.so"
  export CUDACXX=$toolkit/bin/nvcc
}

# Exports ESPALIER_LLAMA_CPP, the directory of llama.cpp's programs. Debian 12 has none, so they come from conda-forge.
install_llama_cpp() {
  local directory=$cache/llama.cpp-$llama_cpp_version
  [[ -z ${ESPALIER_LLAMA_CPP:-} ]] || return 0
  mkdir -p "$cache"
  {
    flock 9
    if [[ ! -d $directory || -e $directory.unfinished ]]; then
      if ! command -v micromamba >/dev/null; then
        say "micromamba was not found, so the tests that need llama.cpp will be skipped"
        return
      fi
      say "installing llama.cpp (about 1 GB) into $directory"
      touch "$directory.unfinished"
      rm -rf "$directory"
      micromamba create --yes --quiet --prefix "$directory" --channel conda-forge "llama.cpp=$llama_cpp_version=cpu*"
      rm "$directory.unfinished"
    fi
  } 9>"$directory.lock"
  export ESPALIER_LLAMA_CPP=$directory/bin
}
