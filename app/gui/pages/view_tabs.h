#pragma once

#include <QTabWidget>
#include <QWidget>
#include <vector>

#include "app/gui/workspace/actions.h"
#include "views/common/widgets.h"

class QCommandLinkButton;
class QLabel;
class QMenu;
class QVBoxLayout;

namespace espalier::gui {

/// Shown instead of the views while no run is selected, with a hint for the next step.
class WelcomePage : public QWidget {
 public:
  WelcomePage(Workspace& workspace, const Actions& actions);

 private:
  void update_content();
  void update_recent_projects();

  Workspace& workspace_;
  const Actions& actions_;
  QLabel* hint_label_;
  QCommandLinkButton* run_link_;
  QVBoxLayout* column_layout_;
  QWidget* recent_panel_ = nullptr;
  views::LazyRefresh lazy_refresh_{*this, [this] { update_content(); }};
};

/// The central widget: the tabs available for the selected run, or the welcome page if no run is selected.
class ViewTabs : public QTabWidget {
 public:
  /// Adds an action for each view to `menu`.
  ViewTabs(Workspace& workspace, const Actions& actions, QMenu& menu);

  /// Whether the current tab uses the inspector dock, which is hidden otherwise.
  bool uses_inspector() const;

 private:
  enum Tab { start, overview, layer, curves, compare, keys, attention, segment };

  QWidget* make_curves_page();
  void add_view(QWidget* page, const QString& title, const QString& tooltip, QMenu& menu);
  bool is_tab_available(int tab) const;
  void update_tab_visibility();

  Workspace& workspace_;
  std::vector<QAction*> tab_actions_;
  Tab fallback_tab_ = overview;  ///< Activated when the current tab becomes unavailable.
};

}  // namespace espalier::gui
