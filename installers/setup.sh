#!/usr/bin/env bash
set -euo pipefail

root=$(realpath "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/..")
build=$(realpath --canonicalize-missing "${ESPALIER_BUILD_DIR:-$root/build}")
# shellcheck source=installers/prerequisites.sh
source "$root/installers/prerequisites.sh"

readonly program_packages=(
  ca-certificates ccache fonts-dejavu-core libcli11-dev libfmt-dev libhdf5-dev libonnx-dev libpcre2-dev
  libprotobuf-dev libqcustomplot-dev libutf8proc-dev libxxhash-dev libzip-dev mold ninja-build nlohmann-json3-dev pkgconf
  python3 python3-venv qt6-base-dev zlib1g-dev
  g++ # It brings the C library's headers, and is old enough to be nvcc's host compiler.
  libqt6gui6 # It holds Qt's xcb platform plugin.
  libqt6svg6 # It draws the icons.
  qt6-image-formats-plugins # They read WebP and TIFF.
)
readonly test_packages=(
  hdf5-tools libgmock-dev libgtest-dev locales
  python3-dev # GPTQModel needs a package that pip builds from its source.
)

usage() {
  cat <<'END'
Usage: installers/setup.sh COMMAND

  run [ARGS]   install what is missing, build, and start the GUI
  build        install what is missing, and build build/bin/espalier and build/bin/espalier-cli
  test         install what is missing, build, and run every test
  package      install what is missing, build, and make a .deb and a .tar.gz in build/packages

It needs GCC 16 and CMake 4.4. It installs Debian's packages with apt (through sudo, unless you are root) and PyTorch
into ~/.cache/espalier, and names each before it does. Jinja2 and pyarrow go there too. A host that has an NVIDIA driver or
Slurm, and no CUDA toolkit, also gets NVIDIA's compiler.

  ESPALIER_TORCH_DIR   the directory of a PyTorch package, 2.11 to 2.16, to use instead of downloading 2.16
  ESPALIER_BUILD_DIR   where to build, instead of build/
  ESPALIER_FETCH_NVCC  ON fetches NVIDIA's compiler on any host, and OFF on none
  CUDAARCHS            the GPU architectures to compile for, as CMake takes them
  ESPALIER_WERROR      ON makes compiler warnings errors
  ESPALIER_TEST_DATA   the directory of public test data; tests that need it are skipped without it
  ESPALIER_LLAMA_CPP   the directory of llama.cpp's programs, for the tests, instead of a download with micromamba
END
}

# A file that includes Torch takes up to 2 GB to compile.
get_job_count() {
  awk -v cores="$(nproc)" '/^MemAvailable/ { fit = int($2 / 2e6); print (fit < 1 ? 1 : fit < cores ? fit : cores) }' \
    /proc/meminfo
}

# Before anything is downloaded. Debian 12's own are too old, so apt cannot supply these.
require_toolchain() {
  is_at_least 16 "$("${CXX:-c++}" -dumpversion 2>/dev/null)" ||
    die "building needs GCC 16 or later. Put it first on PATH, or name it in CC and CXX"
  is_at_least 4.4 "$(cmake --version 2>/dev/null | awk 'NR == 1 { print $3 }')" ||
    die "building needs CMake 4.4 or later on PATH"
}

# A cluster's login node has no GPU, and its compute nodes may.
needs_cuda() {
  [[ ${ESPALIER_FETCH_NVCC:-} != OFF ]] || return 1
  [[ ${ESPALIER_FETCH_NVCC:-} == ON || -e /dev/nvidiactl ]] || command -v sbatch >/dev/null
}

configure() {
  local options=("$@")
  PATH=$PATH:/usr/local/cuda/bin
  if ! command -v "${CUDACXX:-nvcc}" >/dev/null && needs_cuda; then
    install_nvcc
  fi
  if ! command -v "${CUDACXX:-nvcc}" >/dev/null; then
    say "this host has neither a CUDA toolkit nor an NVIDIA driver, so this build runs on the CPU only"
  fi
  install_requirements python python3 "$root/installers/requirements.txt"
  options+=(-DESPALIER_PYTHON="$environment/bin/python")
  [[ -f $build/CMakeCache.txt ]] || options+=(-G Ninja)
  cmake -S "$root" -B "$build" --log-level=WARNING -DESPALIER_TORCH_DIR="$torch_dir" \
    -DESPALIER_WERROR="${ESPALIER_WERROR:-OFF}" "${options[@]}"
}

compile() {
  cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(get_job_count)}" "$@"
}

# Usage: build_programs [TORCH_CHECK]
build_programs() {
  require_toolchain
  install_packages "${program_packages[@]}"
  install_torch "$@"
  configure -DBUILD_TESTING=OFF
  compile --target espalier espalier-cli
}

run_tests() {
  require_toolchain
  install_packages "${program_packages[@]}" "${test_packages[@]}"
  install_torch
  install_beside_torch peers "$root/tests/reference/requirements.txt"
  install_llama_cpp
  configure -DBUILD_TESTING=ON -DESPALIER_PEER_PYTHON="$environment/bin/python"
  compile
  if [[ -n ${ESPALIER_TEST_DATA:-} ]]; then
    ESPALIER_TEST_DATA=$(realpath "$ESPALIER_TEST_DATA")
  fi
  # Each suite reports its own skipped tests, which ctest shows only when verbose. Suites share the cores, so idle
  # threads must not spin.
  GTEST_BRIEF=1 OMP_WAIT_POLICY=passive ctest --test-dir "$build" --parallel 2 --verbose --no-tests=error
}

make_packages() {
  install_packages dpkg-dev file go-md2man
  ESPALIER_FETCH_NVCC=${ESPALIER_FETCH_NVCC:-ON} build_programs is_default_torch
  "$root/installers/write_manuals.sh" "$build"
  (cd "$build" && cpack)
}

case ${1:-} in
  run)
    build_programs
    exec "$build/bin/espalier" "${@:2}"
    ;;
  build) build_programs ;;
  test) run_tests ;;
  package) make_packages ;;
  -h | --help) usage ;;
  *)
    usage >&2
    exit 2
    ;;
esac
