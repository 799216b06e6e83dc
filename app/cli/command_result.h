#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/api/engine.h"
#include "core/config/run_record.h"
#include "core/config/runtime.h"

namespace espalier::cli {

/// A command's output for stdout, as text and as JSON (--json).
struct CommandResult {
  std::string text;
  std::string json;
  bool is_failure = false;
};

CommandResult make_result(std::string text, const nlohmann::json& json);
/// For example, "91.7 MB for llama.cpp".
std::string format_export_size(std::int64_t bytes, const Recipe& recipe);

/// One entry of the `runs` command, as text and as JSON.
std::string format_run_entry(const RunRecord& run);
nlohmann::json to_summary_json(const RunRecord& run);

CommandResult make_run_result(const RunRecord& run);
CommandResult make_run_list_result(const std::vector<RunRecord>& runs);
CommandResult make_evaluation_result(const Evaluation& evaluation);

CommandResult make_export_result(const std::string& destination, ExportFormat format, std::uintmax_t bytes);
/// `destination` is empty if the recipe was not saved.
CommandResult make_recipe_result(const Recipe& recipe, const std::string& destination);
CommandResult make_speed_result(const SpeedMeasurement& speed);
CommandResult make_family_list_result(const std::vector<engine::FamilySummary>& families);
CommandResult make_self_test_result(const std::string& device, const std::vector<KernelCheck>& checks);
/// The result's `text` is empty, because the caller prints `message` to stderr.
CommandResult make_error_result(const std::string& message);

}  // namespace espalier::cli
