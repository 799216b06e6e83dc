#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <string>

#include "core/project/project.h"
#include "tests/gui/window_driver.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"
#include "views/layer/heatmap_display.h"

class QAbstractItemModel;

namespace espalier::test {

QString path_to_qstring(const std::filesystem::path& path);

/// Fixture with a main window, cleared QSettings and a temporary directory.
class GuiTest : public testing::Test {
 protected:
  /// Opens a tiny random model and configures small calibration and evaluation sets.
  void prepare_run(const ModelShape& shape = {});
  /// Clicks Run, waits for the job, and returns the stored run.
  RunRecord run_recipe();
  RunRecord run_recipe(const QString& method, const QString& sparsity);

  Project get_project() const { return Project::open(driver.workspace.get_project_path().toStdString()); }
  const Recipe& get_recipe() { return driver.workspace.get_recipe_draft().value(); }
  std::string get_selected_run_text() const;
  void select_in_run_list(int row) const;
  void click_tab(const char* tabs, const QString& title) const;
  QStringList get_visible_tabs(const char* tabs) const;

  /// Waits until the table `name` has `row_count` rows.
  const QAbstractItemModel& wait_for_table(const char* name, std::size_t row_count) const;
  void click_row(const char* table, int row) const;
  void open_row(const char* table, int row) const;

  /// Waits until `file` exists, then returns its contents.
  static std::string wait_and_read_file(const std::filesystem::path& file);

  struct SettingsReset {
    SettingsReset();
  } settings_reset;
  ScratchDirectory scratch;
  WindowDriver driver;
};

std::string get_cell_text(const QAbstractItemModel& table, int row, int column);
/// Checks that the displayed number (about three digits) is within 0.5% of `expected`.
testing::AssertionResult is_cell_near(const QAbstractItemModel& table, int row, int column, double expected);

/// Heatmap values of a pruned float32 layer, computed from the project and checkpoint independently of the views.
struct ExpectedHeatmaps {
  float at(heatmaps::HeatmapKind kind, const heatmaps::Position& weight) const {
    return values.at(kind)[weight.row * columns + weight.column];
  }

  std::int64_t columns = 0;
  std::map<heatmaps::HeatmapKind, std::vector<float>> values;
};

/// Fixture with a main window and a project of tiny-model runs.
class LayerTest : public testing::Test {
 protected:
  LayerTest();

  /// Adds a run to the project. Overrides `recipe.calibration` and disables evaluation.
  RunRecord add_run(Recipe recipe) const;
  /// Opens the project and shows the last layer of the newest run in the Layer tab.
  void open_last_layer();
  Project get_project() const { return Project::open(scratch / "study.h5"); }
  ExpectedHeatmaps load_expected_heatmaps(const RunRecord& run, const LayerRecord& layer) const;

  views::Selection& get_selection() { return driver.workspace.get_selection(); }
  /// Waits until the heatmap named `display` is rendered for the current region.
  views::HeatmapDisplay& wait_for_heatmap(const char* display) const;
  /// Waits until `display` shows a notice that contains `fragment`.
  void wait_for_notice(const char* display, const QString& fragment) const;
  QPoint get_weight_pixel(const views::HeatmapDisplay& display, const heatmaps::Position& weight);
  /// Returns the rendered color of the cell of `weight`, sampled above its value label.
  QColor get_weight_color(const views::HeatmapDisplay& display, const heatmaps::Position& weight);
  void open_what_if_tab() const;

  ScratchDirectory scratch;
  WindowDriver driver;
};

}  // namespace espalier::test
