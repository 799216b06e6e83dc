#include <ATen/ATen.h>

#include <functional>
#include <memory>

#include "core/api/engine.h"
#include "core/api/internal/model_backend.h"
#include "core/api/internal/stored_runs.h"
#include "core/backend/allocator.h"
#include "core/config/runtime.h"
#include "core/export/llm_formats.h"
#include "core/export/model_card.h"
#include "core/io/model_directory.h"

namespace espalier::engine {
namespace {

namespace fs = std::filesystem;

struct Exporter {
  std::unique_ptr<ModelBackend> model;
  ExportPlanner make_plan;
};

Exporter make_run_exporter(const ModelSource& source, const Project& project, const RunRecord& run) {
  require_weights(run);
  Exporter exporter{open_model_backend(source, run.kind)};
  exporter.make_plan = exporter.model->make_export_planner(project, run);
  return exporter;
}

bool is_single_file_path(ExportFormat format, const fs::path& destination) {
  return format == ExportFormat::gguf && destination.extension() == ".gguf";
}

ExportPlan plan_run_export(const Exporter& exporter, const Project& project, RunRecord run, ExportFormat format,
                           bool is_single_file) {
  if (const auto reason = get_unsupported_reason(format, run)) throw InputError("{}", *reason);
  run.evaluations = exporter.model->get_export_evaluations(project, run, format);
  const std::string license = read_license(exporter.model->get_checkpoint().get_directory());
  ExportSettings settings{format, get_public_name(run.model.name), make_model_card(run, format, license),
                          is_single_file, run.recipe.runtime};
  settings.model_card +=
      make_usage_section(run.kind, settings, exporter.make_plan(settings), format == ExportFormat::compressed_tensors);
  return exporter.make_plan(settings);
}

std::string read_model_card(const fs::path& directory) {
  const fs::path card = directory / kModelCardFile;
  if (!fs::exists(card)) return "";
  require_inside_directory(card, directory);
  return std::string(MappedFile(card).get_text());
}

ExportPlan plan_with_error_context(std::string_view source_name, ExportFormat format,
                                   const std::function<ExportPlan()>& make_plan) try {
  return make_plan();
} catch (const InputError& error) {
  throw InputError("{} cannot be exported as {}: {}", source_name, get_format_info(format).name, error.what());
}

ExportPlan make_validated_plan(const Exporter& exporter, const ModelSource& source, const Project& project,
                               const RunRecord& run, ExportFormat format, const fs::path& destination) {
  ExportPlan plan = plan_with_error_context("run " + run.id, format, [&] {
    return plan_run_export(exporter, project, run, format, is_single_file_path(format, destination));
  });
  validate_destination(plan, source.path, destination);
  return plan;
}

}  // namespace

std::vector<ExportOption> get_export_options(const ModelSource& source, const Project& project, const RunRecord& run,
                                             const Job& job) {
  const Exporter exporter = make_run_exporter(source, project, run);
  std::vector<ExportOption> options;
  for (const ExportFormatInfo& format : kExportFormats) {
    job.throw_if_stopped();
    try {
      options.push_back(
          {format.format, plan_run_export(exporter, project, run, format.format, false).get_byte_count()});
    } catch (const InputError& error) {
      options.push_back({.format = format.format, .unsupported_reason = error.what()});
    }
  }
  return options;
}

std::uintmax_t export_run(const ModelSource& source, const Project& project, const RunRecord& run, ExportFormat format,
                          const fs::path& destination, const Job& job, const DataLoader& loader) {
  const AllocatorGuard allocator_guard({});
  const Exporter exporter = make_run_exporter(source, project, run);
  ExportPlan plan = make_validated_plan(exporter, source, project, run, format, destination);
  if (exporter.model->evaluate_export(project, run, format, loader, job)) {
    plan = make_validated_plan(exporter, source, project, run, format, destination);
  }
  require_same_model(exporter.model->verify_weights(job), run);
  plan.require_source_unchanged = [&] { exporter.model->get_checkpoint().require_unchanged(); };
  write_export(plan, source.path, destination, job);
  return plan.get_byte_count();
}

std::uintmax_t convert_model(const ModelSource& source, ExportFormat format, const fs::path& destination,
                             const Job& job) {
  const AllocatorGuard allocator_guard({});
  Exporter exporter{open_model_backend(source, get_model_kind(source))};
  exporter.make_plan = exporter.model->make_export_planner();
  ExportSettings settings{format, get_public_name(source.name),
                          replace_format_section(read_model_card(source.path), format),
                          is_single_file_path(format, destination)};
  ExportPlan plan = plan_with_error_context(source.name, format, [&] {
    if (!settings.model_card.empty())
      settings.model_card += make_usage_section(get_model_kind(source), settings, exporter.make_plan(settings),
                                                /*keeps_activations=*/false);
    return exporter.make_plan(settings);
  });
  validate_destination(plan, source.path, destination);
  exporter.model->verify_weights(job);
  plan.require_source_unchanged = [&] { exporter.model->get_checkpoint().require_unchanged(); };
  write_export(plan, source.path, destination, job);
  return plan.get_byte_count();
}

}  // namespace espalier::engine
