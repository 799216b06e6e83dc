#include "app/gui/pages/view_tabs.h"

#include <QBoxLayout>
#include <QCommandLinkButton>
#include <QMenu>
#include <QTabBar>
#include <QToolButton>

#include "app/gui/pages/compare_page.h"
#include "app/gui/pages/layer_page.h"
#include "app/gui/pages/overview_page.h"
#include "app/gui/sam/sam_pages.h"
#include "app/gui/workspace/workspace.h"
#include "views/common/widgets.h"
#include "views/curves/curves_view.h"

namespace espalier::gui {
namespace {

constexpr int kColumnWidth = 500;
constexpr int kLogoSize = 64;
constexpr int kMaxRecentLinks = 5;

QCommandLinkButton* make_link(QAction* action, const QString& title, const QString& description) {
  auto* link = new QCommandLinkButton(title, description);
  link->setObjectName(action->objectName() + "_link");
  link->setIcon(action->icon());
  link->setEnabled(action->isEnabled());
  link->setFixedHeight(link->heightForWidth(kColumnWidth));
  QObject::connect(link, &QCommandLinkButton::clicked, action, &QAction::trigger);
  QObject::connect(action, &QAction::enabledChanged, link, &QWidget::setEnabled);
  return link;
}

QLayout* make_banner() {
  auto* logo = new QLabel;
  logo->setPixmap(QIcon(":/icons/espalier.svg").pixmap(kLogoSize));
  auto* text_layout = new QVBoxLayout;
  text_layout->setSpacing(0);
  text_layout->addWidget(views::make_heading_label("Espalier", 2.2));
  text_layout->addWidget(views::make_muted_label("Prune and quantize a model, and measure the accuracy loss."));
  auto* banner = new QHBoxLayout;
  banner->setSpacing(14);
  banner->addWidget(logo);
  banner->addLayout(text_layout, 1);
  return banner;
}

}  // namespace

WelcomePage::WelcomePage(Workspace& workspace, const Actions& actions)
    : workspace_(workspace),
      actions_(actions),
      hint_label_(views::make_plain_label()),
      run_link_(make_link(actions.run, "Run", "The run is saved incrementally, so you can stop and resume it.")) {
  hint_label_->setWordWrap(true);
  auto* content = new QWidget;
  content->setFixedWidth(kColumnWidth);
  column_layout_ = new QVBoxLayout(content);
  column_layout_->addLayout(make_banner());
  column_layout_->addSpacing(12);
  column_layout_->addWidget(hint_label_);
  column_layout_->addWidget(run_link_);
  column_layout_->addWidget(
      make_link(actions.open_model, "Open a model", "By its Hugging Face id, or from a directory or file."));
  column_layout_->addWidget(
      make_link(actions.open_project, "Open a project", "Earlier runs open even without their model."));
  column_layout_->addWidget(
      make_link(actions.sample_run, "Try a sample run",
                "Downloads SmolLM2-135M (270 MB) and prunes it to 50% sparsity in a minute or two."));
  column_layout_->addWidget(
      views::make_muted_label("You can also drop a model, project, recipe or calibration data here."));

  auto* layout = new QVBoxLayout(this);
  layout->addStretch(2);
  layout->addWidget(content, 0, Qt::AlignHCenter);
  layout->addStretch(3);

  connect(&workspace, &Workspace::model_changed, &lazy_refresh_, &views::LazyRefresh::request_refresh);
  connect(&workspace, &Workspace::project_changed, &lazy_refresh_, &views::LazyRefresh::request_refresh);
  connect(&workspace.get_job_runner(), &JobRunner::queue_changed, &lazy_refresh_, &views::LazyRefresh::request_refresh);
}

void WelcomePage::update_content() {
  const bool has_model = !workspace_.get_model().name.isEmpty();
  if (workspace_.get_job_runner().is_busy()) {
    hint_label_->setText(has_model ? "Working. A run's layers appear here as they finish." : "Opening the model…");
  } else {
    hint_label_->setText(has_model ? "The model is ready. Choose a recipe on the left, then run it."
                                   : "Start with a model.");
  }
  run_link_->setVisible(has_model);
  update_recent_projects();
  recent_panel_->setEnabled(actions_.open_project->isEnabled());
}

void WelcomePage::update_recent_projects() {
  delete recent_panel_;
  recent_panel_ = new QWidget;
  column_layout_->addWidget(recent_panel_);
  auto* list_layout = new QVBoxLayout(recent_panel_);
  list_layout->setContentsMargins(0, 10, 0, 0);
  list_layout->setSpacing(0);
  if (!actions_.recent_projects->isEmpty()) list_layout->addWidget(views::make_heading_label("Recent projects"));
  for (QAction* project_action : actions_.recent_projects->actions().mid(0, kMaxRecentLinks)) {
    auto* button = new QToolButton;
    button->setDefaultAction(project_action);
    button->setAutoRaise(true);
    list_layout->addWidget(button);
  }
}

ViewTabs::ViewTabs(Workspace& workspace, const Actions& actions, QMenu& menu) : workspace_(workspace) {
  setObjectName("views");
  setDocumentMode(true);
  addTab(new WelcomePage(workspace, actions), "Start");
  add_view(make_overview_page(workspace, *actions.run_ablation), "Overview", "The run's metrics and per-layer errors",
           menu);
  add_view(make_layer_page(workspace), "Layer", "Heatmaps of one layer, down to individual weights", menu);
  add_view(make_curves_page(), "Curves", "Metrics of all runs in the project, by method", menu);
  add_view(new ComparePage(workspace), "Compare", "The selected run against another", menu);
  add_view(make_keys_page(workspace), "Keys", "Attention modules with bimodal key distributions", menu);
  add_view(make_attention_page(workspace), "Attention", "Post-softmax distributions and their quantization levels",
           menu);
  add_view(make_segment_page(workspace), "Segment", "Reference and quantized masks of an image", menu);

  connect(&workspace, &Workspace::model_changed, this, &ViewTabs::update_tab_visibility);
  connect(&workspace.get_selection(), &views::Selection::run_changed, this, &ViewTabs::update_tab_visibility);
  connect(&workspace, &Workspace::layer_view_requested, this, [this] { setCurrentIndex(layer); });
  connect(&workspace, &Workspace::sweep_started, this, [this] {
    if (is_tab_available(curves)) {
      setCurrentIndex(curves);
    } else {
      fallback_tab_ = curves;
    }
  });
  connect(actions.run_ablation, &QAction::triggered, this, [this] { setCurrentIndex(overview); });
  update_tab_visibility();
}

QWidget* ViewTabs::make_curves_page() {
  auto* view = new views::CurvesView(workspace_.get_run_list().get_runs(), workspace_.get_selection());
  connect(&workspace_, &Workspace::runs_changed, view, &views::CurvesView::refresh);
  connect(view, &views::CurvesView::run_activated, this, [this] { setCurrentIndex(overview); });
  return view;
}

void ViewTabs::add_view(QWidget* page, const QString& title, const QString& tooltip, QMenu& menu) {
  const int tab = addTab(page, title);
  QAction* action = menu.addAction(title, this, [this, tab] { setCurrentIndex(tab); });
  action->setObjectName("show_" + title.toLower());
  action->setShortcut(QString("Ctrl+%1").arg(tab));
  setTabToolTip(tab, QString("%1 (Ctrl+%2)").arg(tooltip).arg(tab));
  tab_actions_.push_back(action);
}

bool ViewTabs::uses_inspector() const {
  return currentIndex() == overview || currentIndex() == layer;
}

bool ViewTabs::is_tab_available(int tab) const {
  const bool has_run = workspace_.get_selection().get_run() != nullptr;
  const bool is_sam = workspace_.get_active_model_kind() == ModelKind::sam;
  if (tab == start) return !has_run;
  if (tab == segment) return is_sam;
  return has_run && (is_sam || tab < keys);
}

void ViewTabs::update_tab_visibility() {
  int active_tab = currentIndex();
  if (!is_tab_available(active_tab))
    active_tab = is_tab_available(start) ? start : std::exchange(fallback_tab_, overview);
  // Activate `active_tab` first: hiding the current tab would otherwise activate an unrelated one.
  setTabVisible(active_tab, true);
  setCurrentIndex(active_tab);
  for (int tab = start; tab < count(); ++tab) {
    if (isTabVisible(tab) != is_tab_available(tab)) setTabVisible(tab, is_tab_available(tab));
    if (tab != start) tab_actions_[tab - 1]->setVisible(is_tab_available(tab));
  }
  tabBar()->setVisible(!is_tab_available(start) || is_tab_available(segment));
}

}  // namespace espalier::gui
