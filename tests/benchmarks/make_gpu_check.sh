#!/usr/bin/env bash
# Usage: make_gpu_check.sh DIRECTORY PROGRAM...
# Copies the programs and the libraries that they need, apart from PyTorch's and the C library. The host's own
# C++ runtime may be older than our compiler's.
set -euo pipefail
directory=$1
shift
rm -rf "$directory"
mkdir -p "$directory/bin" "$directory/lib"
install --strip --target-directory "$directory/bin" "$@"
install "$(dirname "$0")/run_gpu_check.sh" "$directory/run"

host_libraries='/(torch|nvidia)/|/(libc|libm|libdl|librt|libpthread|libutil|libresolv|libgomp|libcuda)\.so'
ldd "$@" | sed -n 's/.* => \(.*\) (0x.*/\1/p' | sort -u | grep -Ev "$host_libraries" |
  xargs -d '\n' install --strip --target-directory "$directory/lib"
echo "Copy $directory to the GPU's host, and start 'run' in it."
