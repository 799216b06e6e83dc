#include "core/project/project_copier.h"

#include <fmt/ranges.h>
#include <zip.h>

#include <algorithm>
#include <array>
#include <memory>
#include <tuple>

#include "core/common/atomic_files.h"
#include "core/common/files.h"
#include "core/common/token_hashes.h"
#include "core/config/recipe.h"
#include "core/project/project.h"
#include "core/project/project_files.h"
#include "core/project/run_analysis.h"
#include "core/project/run_artifact.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;

void require_absent(const fs::path& path) {
  if (fs::exists(fs::symlink_status(path))) throw InputError("{} already exists. Choose a new name", path.string());
}

RunRecord strip_private_data(RunRecord run) {
  if (run.model.name.starts_with('/')) run.model.name = "./" + strip_directories(run.model.name);
  run.recipe = strip_directories(run.recipe);
  if (!run.failure_reason.empty()) run.failure_reason = "the reason was left out of the archive";
  run.notes.clear();
  return run;
}

/// Generated calibration data, public datasets and image hashes are not private.
bool has_private_tokens(const RunRecord& run) {
  const std::string& source = run.recipe.calibration.source;
  return run.kind == ModelKind::language && !source.empty() && !is_public_dataset(source);
}

bool is_evaluated_on_public_text(const RunRecord& run) {
  const std::string& source = run.recipe.evaluation.source;
  return source.empty() ? !has_private_tokens(run) : is_public_dataset(source);
}

project_files::Index make_index(const std::vector<RunRecord>& runs) {
  project_files::Index index;
  for (const RunRecord& run : runs) index.add_run(run);
  return index;
}

std::uintmax_t count_run_bytes(const fs::path& runs_directory) {
  std::uintmax_t bytes = 0;
  std::error_code ignored;
  for (const fs::path& run : fs::directory_iterator(runs_directory, ignored)) {
    if (!parse_run_id(run.filename())) continue;
    for (const fs::path& file : fs::directory_iterator(run, ignored)) bytes += get_file_version(file).size;
  }
  return bytes;
}

}  // namespace

void zip_directory(const fs::path& directory, const fs::path& zip_file, const Job& job) {
  Job callback_job = job;
  std::unique_ptr<zip_t, decltype(&zip_discard)> archive(zip_open(zip_file.c_str(), ZIP_CREATE | ZIP_EXCL, nullptr),
                                                         zip_discard);
  if (!archive) throw_system_error("cannot create", zip_file);
  const auto check_success = [&](bool succeeded) {
    job.throw_if_stopped();
    if (!succeeded) throw std::runtime_error(fmt::format("cannot write the archive: {}", zip_strerror(archive.get())));
  };

  std::uintmax_t total_bytes = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory)) {
    const fs::path name = entry.path().lexically_relative(directory);
    if (entry.is_directory()) {
      check_success(zip_dir_add(archive.get(), name.c_str(), 0) >= 0);
      continue;
    }
    zip_source_t* source = zip_source_file(archive.get(), entry.path().c_str(), 0, 0);
    const zip_int64_t index = source == nullptr ? -1 : zip_file_add(archive.get(), name.c_str(), source, 0);
    if (index < 0) zip_source_free(source);
    check_success(index >= 0 && zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) == 0);
    total_bytes += entry.file_size();
  }
  require_disk_space(zip_file.parent_path(), total_bytes);

  const auto report_progress = [](zip_t*, double fraction, void* state) {
    if (const Job& current_job = *static_cast<Job*>(state); current_job.on_progress)
      current_job.on_progress({"writing the archive", fraction});
  };
  const auto is_stopped = [](zip_t*, void* state) {
    return static_cast<Job*>(state)->stop_token.stop_requested() ? 1 : 0;
  };
  zip_register_progress_callback_with_state(archive.get(), 0.01, report_progress, nullptr, &callback_job);
  zip_register_cancel_callback_with_state(archive.get(), is_stopped, nullptr, &callback_job);
  // zip_close frees the archive only on success.
  if (zip_close(archive.get()) != 0) check_success(false);
  std::ignore = archive.release();
}

std::string format_copy_report(const CopyReport& report, const std::string& destination) {
  std::string text =
      fmt::format("Wrote {} run{} to {}.", report.run_count, report.run_count == 1 ? "" : "s", destination);
  if (!report.skipped_run_ids.empty())
    text += fmt::format(" Skipped as corrupt: {}.", fmt::join(report.skipped_run_ids, ", "));
  return text;
}

CopyReport ProjectCopier::save_as(const Project& project, const fs::path& project_path, const Job& job) {
  Project::validate_writable(project_path);
  const Project copy(project_path);
  require_absent(copy.get_path());
  require_absent(copy.get_runs_directory());
  remove_abandoned_outputs(copy.get_path().parent_path());
  require_disk_space(copy.get_path().parent_path(), count_run_bytes(project.get_runs_directory()));

  const StagedOutput staged(copy.get_runs_directory());
  fs::create_directory(staged.get_path());
  CopyReport report = ProjectCopier(project, {.include_private_data = true}, job).copy_runs(staged.get_path());
  require_absent(copy.get_path());
  staged.commit();
  project_files::write_index(copy.get_path(), make_index(copy.list_runs()), OverwritePolicy::reject);
  return report;
}

CopyReport ProjectCopier::write_archive(const Project& project, const fs::path& zip_file, CopyOptions options,
                                        const Job& job) {
  const fs::path destination = resolve_path(zip_file);
  if (destination.extension() != ".zip")
    throw InputError("an archive's name must end in .zip, unlike {}", zip_file.string());
  require_absent(destination);
  require_writable(destination.parent_path());
  const StagedOutput contents(destination);
  const Project copy(contents.get_path() / destination.filename().replace_extension(".h5"));
  fs::create_directories(copy.get_runs_directory());
  CopyReport report = ProjectCopier(project, options, job).copy_runs(copy.get_runs_directory());
  // Reading the copy resolves a local model's name to an absolute path, which must be stripped again.
  std::vector<RunRecord> runs = copy.list_runs();
  if (!options.include_private_data) std::ranges::transform(runs, runs.begin(), strip_private_data);
  project_files::write_index(copy.get_path(), make_index(runs));

  const StagedOutput staged(destination);
  zip_directory(contents.get_path(), staged.get_path(), job);
  staged.commit();
  return report;
}

CopyReport ProjectCopier::copy_runs(const fs::path& directory) const {
  const std::vector<RunRecord> runs = project_.list_runs();
  CopyReport report;
  for (const RunRecord& run : runs) {
    job_.throw_if_stopped();
    if (job_.on_progress) {
      job_.on_progress({"copying run " + run.id, report.run_count / static_cast<double>(runs.size())});
    }
    try {
      if (run.model.name.empty()) throw InputError("{}", run.failure_reason);
      copy_run(run, directory / run.id);
      ++report.run_count;
    } catch (const InputError&) {
      fs::remove_all(directory / run.id);
      report.skipped_run_ids.push_back(run.id);
    }
  }
  return report;
}

void ProjectCopier::copy_run(const RunRecord& run, const fs::path& directory) const {
  const fs::path source = project_.get_run_directory(run.id);
  RunRecord copy = options_.include_private_data ? run : strip_private_data(run);
  copy.has_weights &= options_.include_weights;
  TensorView tokens = project_.read_calibration_tokens(run.id);
  fs::create_directory(directory);
  if (!options_.include_private_data && has_private_tokens(run) && !tokens.bytes.empty()) {
    RunArtifact hashes;
    hashes.tensors["hashes"] = hash_token_blocks(tokens);
    project_files::write_artifact(directory, kCalibrationHashesArtifact, hashes);
    tokens = {.type = tokens.type, .shape = {0, 0}};
  }
  static const std::array<fs::path, 6> kPublicArtifacts{"sam",           "weights-only", kCalibrationHashesArtifact,
                                                        kEmbeddingLabel, kLmHeadLabel,   kSizeCurveArtifact};
  const auto is_selected = [&](const std::string& name) {
    return options_.include_private_data || name.starts_with("block-") ||
           std::ranges::contains(kPublicArtifacts, fs::path(name).stem()) ||
           (name == "evaluation-text.h5" && is_evaluated_on_public_text(run));
  };
  project_files::copy_run_files(source, directory, run, is_selected, job_);
  if (!options_.include_private_data) copy_public_artifacts(run, directory);
  project_files::write_run(directory, copy, tokens);
  project_files::write_metadata(directory, copy);
  if (copy.has_weights == run.has_weights) return;
  project_files::drop_embeddings(directory);
  // More blocks may have been written since the run was listed.
  const int block_count = project_files::read_run(directory).get_finished_block_count();
  for (int block = 0; block < block_count; ++block) {
    job_.throw_if_stopped();
    project_files::drop_weights(directory, block);
  }
}

void ProjectCopier::copy_public_artifacts(const RunRecord& run, const fs::path& directory) const {
  const Project copy(fs::path(directory.parent_path()).replace_extension(".h5"));
  for (const Evaluation& evaluation : run.evaluations) {
    std::optional<EvaluationDetail> detail = load_evaluation_detail(project_, run.id, evaluation);
    if (!detail) continue;
    if (!evaluation.is_sample_text) detail->tokens.clear();
    store_evaluation_detail(copy, run.id, evaluation, *detail);
  }
}

}  // namespace espalier
