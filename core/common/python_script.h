#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/common/job.h"

namespace espalier {

/// Runs an embedded script in $ESPALIER_PYTHON, or else in the interpreter chosen at build time, in isolated mode.
/// `input` is its standard input, and its standard output is returned.
///
/// A script rejects its input with `sys.exit(message)`, which is thrown as InputError with the prefix `context`.
std::string run_python_script(std::string_view script, const std::vector<std::string>& arguments,
                              std::string_view input, std::string_view context, const Job& job);

}  // namespace espalier
