#include "app/gui/pages/overview_page.h"

#include "app/gui/sam/sam_pages.h"
#include "app/gui/workspace/workspace.h"
#include "core/common/numbers.h"
#include "core/project/run_analysis.h"
#include "core/project/sam_statistics.h"
#include "views/overview/overview.h"

namespace espalier::gui {
namespace {

constexpr const char* kDetailTag = "overview detail";

void load_overview_detail(Workspace& workspace, views::Overview& overview) {
  const RunRecord& run = *workspace.get_selection().get_run();
  const auto on_loaded = [&workspace, &overview, id = run.id](const views::RunDetail& detail) {
    if (workspace.get_selection().get_run() && workspace.get_selection().get_run()->id == id)
      overview.show_detail(detail);
  };
  workspace.get_io_queue().post(
      kDetailTag,
      [run, project_path = workspace.get_project_path().toStdString(), protocol_index = overview.get_protocol_index()] {
        return load_run_detail(project_path, run, protocol_index);
      },
      on_loaded,
      [&workspace, on_loaded](const Failure& failure) {
        on_loaded({});
        emit workspace.status_message_posted("Part of this run cannot be read: " + failure.message);
      });
}

}  // namespace

QWidget* make_overview_page(Workspace& workspace, QAction& ablation_action) {
  auto* overview = new views::Overview(workspace.get_selection(), ablation_action, make_quantizer_ranking(workspace));
  QObject::connect(overview, &views::Overview::layer_activated, &workspace, &Workspace::layer_view_requested);
  QObject::connect(overview, &views::Overview::detail_requested, overview,
                   [&workspace, overview] { load_overview_detail(workspace, *overview); });
  QObject::connect(overview, &views::Overview::size_selected, overview, [&workspace](std::int64_t bytes) {
    constexpr std::int64_t kRoundingBytes = 10'000;
    Recipe recipe = workspace.get_selection().get_run()->recipe;
    recipe.file_size_limit = ceil_div(bytes, kRoundingBytes) * kRoundingBytes;
    workspace.get_recipe_draft().push_edit(recipe, "the size");
  });
  return overview;
}

views::RunDetail load_run_detail(const std::filesystem::path& project_path, const RunRecord& run, int protocol_index) {
  if (run.kind == ModelKind::sam) {
    return {.bit_operation_ratio = load_quantizer_statistics(Project::open(project_path), run.id).bit_operation_ratio};
  }
  views::RunDetail detail;
  if (run.recipe.allocates_formats()) detail.size_curve = load_size_curve(Project::open(project_path), run.id);
  if (protocol_index < 0 || protocol_index >= std::ssize(run.evaluations)) return detail;
  detail.output_errors = load_evaluation_detail(Project::open(project_path), run.id, run.evaluations[protocol_index])
                             .value_or(EvaluationDetail{})
                             .output_errors;
  return detail;
}

}  // namespace espalier::gui
