#!/usr/bin/env bash
# The SparseGPT paper's OPT-125M perplexities, on raw WikiText-2: dense 27.66, magnitude 193, 50% 36.85 and 2:4 59.76.
set -euo pipefail
cli=${ESPALIER_BIN:-$(dirname "$0")/../../build/bin}/espalier-cli
project=${1:-opt-125m.h5}
for recipe in magnitude=0.5 sparsegpt=0.5 sparsegpt=2:4; do
  "$cli" compress facebook/opt-125m --project "$project" --method "${recipe%=*}" --sparsity "${recipe#*=}" \
    --calibration c4 --samples 128 --length 2048 --eval wikitext2
done
