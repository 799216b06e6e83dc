#pragma once

#include "app/inputs/documents.h"
#include "app/inputs/inputs.h"

namespace espalier::inputs {

/// Returns the train split for calibration or the test split for evaluation, joined into one string as in the papers.
Documents load_wikitext2(CorpusPurpose purpose, const Job& job);

/// Splits a prefix of C4's first training shard: the first 3/4 of its documents for calibration, the rest for
/// evaluation.
Documents load_c4(CorpusPurpose purpose, const Job& job);

}  // namespace espalier::inputs
