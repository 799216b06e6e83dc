#include "app/gui/sam/sam_pages.h"

#include <QLabel>
#include <QStackedWidget>
#include <functional>

#include "app/gui/sam/segment_page.h"
#include "app/gui/workspace/workspace.h"
#include "core/project/sam_statistics.h"
#include "views/common/widgets.h"
#include "views/sam/attention_views.h"
#include "views/sam/module_tables.h"

namespace espalier::gui {
namespace {

/// Loads the selected run's quantizer statistics into a view, or shows why they are unavailable.
class StatisticsPage : public QStackedWidget {
 public:
  template <typename View>
  StatisticsPage(Workspace& workspace, const QString& name, View* view)
      : workspace_(workspace),
        view_(view),
        update_view_([view](const QuantizerStatistics& statistics) { view->show_statistics(statistics); }) {
    setObjectName(name);
    message_label_->setObjectName(name + "_message");
    message_label_->setAlignment(Qt::AlignCenter);
    message_label_->setWordWrap(true);
    addWidget(message_label_);
    addWidget(view);
    connect(&workspace.get_selection(), &views::Selection::run_changed, this, [this] {
      workspace_.get_io_queue().discard(objectName());
      // Clear a hidden page, so it does not briefly show the previous run's statistics when it becomes visible.
      if (!isVisible()) show_message({});
      lazy_refresh_.request_refresh();
    });
  }
  ~StatisticsPage() override { workspace_.get_io_queue().discard(objectName()); }

 private:
  void show_message(const QString& message) {
    message_label_->setText(message);
    setCurrentWidget(message_label_);
  }

  void load_statistics() {
    const RunRecord* run = workspace_.get_selection().get_run();
    if (!run || run->kind != ModelKind::sam) {
      show_message(run ? "" : "Run a recipe to see this.");
      return;
    }
    workspace_.get_io_queue().post(
        objectName(),
        [project_path = workspace_.get_project_path().toStdString(), id = run->id] {
          return load_quantizer_statistics(Project::open(project_path), id);
        },
        [this](const QuantizerStatistics& statistics) {
          if (statistics.attentions.empty()) return show_message("This run has no quantizer statistics yet.");
          update_view_(statistics);
          setCurrentWidget(view_);
        },
        [this](const Failure& failure) {
          show_message("This run's quantizer statistics cannot be read: " + failure.message);
        });
  }

  Workspace& workspace_;
  QWidget* view_;
  std::function<void(const QuantizerStatistics&)> update_view_;
  QLabel* message_label_ = views::make_muted_label();
  views::LazyRefresh lazy_refresh_{*this, [this] { load_statistics(); }};
};

/// Edits are written only to a SAM recipe. A language model recipe rejects thresholds, so they are only previewed.
void bind_thresholds_to_recipe(views::KeysView* view, Workspace& workspace) {
  const auto has_sam_recipe = [&workspace] { return workspace.get_model().kind == ModelKind::sam; };
  const auto update_thresholds = [&workspace, view, has_sam_recipe] {
    const RunRecord* run = workspace.get_selection().get_run();
    const SamSettings& settings = (run && !has_sam_recipe() ? run->recipe : workspace.get_recipe_draft().value()).sam;
    view->set_thresholds({settings.peak_height, settings.peak_distance});
  };
  QObject::connect(&workspace.get_recipe_draft(), &RecipeDraft::changed, view, update_thresholds);
  QObject::connect(&workspace, &Workspace::model_changed, view, update_thresholds);
  QObject::connect(&workspace.get_selection(), &views::Selection::run_changed, view, update_thresholds);
  update_thresholds();

  QObject::connect(view, &views::KeysView::thresholds_edited, view,
                   [&workspace, has_sam_recipe](const views::PeakThresholds& thresholds, bool is_new_step) {
                     if (!has_sam_recipe()) return;
                     Recipe recipe = workspace.get_recipe_draft().value();
                     recipe.sam.peak_height = thresholds.height;
                     recipe.sam.peak_distance = thresholds.distance;
                     std::invoke(is_new_step ? &RecipeDraft::push_edit : &RecipeDraft::merge_edit,
                                 workspace.get_recipe_draft(), recipe, "the change of BIG's thresholds");
                   });
}

}  // namespace

QWidget* make_keys_page(Workspace& workspace) {
  auto* view = new views::KeysView(workspace.get_selection());
  bind_thresholds_to_recipe(view, workspace);
  return new StatisticsPage(workspace, "keys_page", view);
}

QWidget* make_attention_page(Workspace& workspace) {
  return new StatisticsPage(workspace, "attention_page", new views::AttentionView(workspace.get_selection()));
}

QWidget* make_segment_page(Workspace& workspace) {
  return new SegmentPage(workspace);
}

QWidget* make_quantizer_ranking(Workspace& workspace) {
  auto* ranking = new views::QuantizerRanking(workspace.get_selection());
  QObject::connect(ranking, &views::TableView::row_activated, &workspace, &Workspace::layer_view_requested);
  return new StatisticsPage(workspace, "ranking_page", ranking);
}

}  // namespace espalier::gui
