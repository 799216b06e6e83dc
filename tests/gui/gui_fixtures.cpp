#include "tests/gui/gui_fixtures.h"

#include <QApplication>
#include <QFile>
#include <QLabel>
#include <QListView>
#include <QSettings>
#include <QTabBar>
#include <QTabWidget>
#include <QTableView>
#include <QTest>
#include <cmath>

#include "app/tasks/tasks.h"
#include "core/io/checkpoint.h"
#include "core/project/stored_layer.h"
#include "tests/support/tiny_model.h"

namespace espalier::test {

QString path_to_qstring(const std::filesystem::path& path) {
  return QString::fromStdString(path.string());
}

GuiTest::SettingsReset::SettingsReset() {
  QSettings().clear();
}

void GuiTest::prepare_run(const ModelShape& shape) {
  driver.open_model(path_to_qstring(save_random_model(scratch / "model", shape)));
  driver.set_text("calibration_source", path_to_qstring(scratch.write("calibration.txt", make_random_text(8000, 1))));
  driver.set_text("calibration_samples", "16");
  driver.set_text("calibration_length", "64");
  driver.set_text("evaluation_count", "3");
}

RunRecord GuiTest::run_recipe() {
  driver.click("run");
  driver.wait_until_idle();
  return get_project().read_run(std::nullopt);
}

RunRecord GuiTest::run_recipe(const QString& method, const QString& sparsity) {
  driver.select_item("method", method);
  driver.set_text("sparsity", sparsity);
  return run_recipe();
}

std::string GuiTest::get_selected_run_text() const {
  return driver.find_child<QListView>("runs").currentIndex().data().toString().toStdString();
}

void GuiTest::select_in_run_list(int row) const {
  auto& list = driver.find_child<QListView>("runs");
  const QModelIndex index = list.model()->index(row, 0);
  list.scrollTo(index);
  QTest::mouseClick(list.viewport(), Qt::LeftButton, {}, list.visualRect(index).center());
}

void GuiTest::click_tab(const char* tabs, const QString& title) const {
  QTabBar* bar = driver.find_child<QTabWidget>(tabs).tabBar();
  for (int tab = 0; tab < bar->count(); ++tab) {
    if (bar->tabText(tab) == title) QTest::mouseClick(bar, Qt::LeftButton, {}, bar->tabRect(tab).center());
  }
  ASSERT_EQ(bar->tabText(bar->currentIndex()), title);
}

QStringList GuiTest::get_visible_tabs(const char* tabs) const {
  const auto& widget = driver.find_child<QTabWidget>(tabs);
  QStringList titles;
  for (int tab = 0; tab < widget.count(); ++tab) {
    if (widget.isTabVisible(tab)) titles.append(widget.tabText(tab));
  }
  return titles;
}

const QAbstractItemModel& GuiTest::wait_for_table(const char* name, std::size_t row_count) const {
  const QAbstractItemModel& model = *driver.find_child<QTableView>(name).model();
  wait_until(fmt::format("{} rows of {}", row_count, name),
             [&] { return std::cmp_equal(model.rowCount(), row_count); });
  return model;
}

void GuiTest::click_row(const char* table, int row) const {
  auto& view = driver.find_child<QTableView>(table);
  const QModelIndex index = view.model()->index(row, 0);
  view.scrollTo(index);
  QTest::mouseClick(view.viewport(), Qt::LeftButton, {}, view.visualRect(index).center());
}

void GuiTest::open_row(const char* table, int row) const {
  click_row(table, row);
  QTest::keyClick(&driver.find_child(table), Qt::Key_Return);
}

std::string GuiTest::wait_and_read_file(const std::filesystem::path& file) {
  wait_until(file.string(), [&] { return std::filesystem::exists(file); });
  QFile saved(file);
  return saved.open(QIODevice::ReadOnly) ? saved.readAll().toStdString() : "";
}

std::string get_cell_text(const QAbstractItemModel& table, int row, int column) {
  return table.index(row, column).data().toString().toStdString();
}

testing::AssertionResult is_cell_near(const QAbstractItemModel& table, int row, int column, double expected) {
  const double actual = table.index(row, column).data().toDouble();
  if (std::abs(actual - expected) <= 0.005 * std::abs(expected)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the cell shows " << get_cell_text(table, row, column) << ", expected "
                                     << expected;
}

using heatmaps::HeatmapKind;

LayerTest::LayerTest() {
  save_random_model(scratch / "model");
  scratch.write("calibration.txt", make_random_text(8000, 1));
}

RunRecord LayerTest::add_run(Recipe recipe) const {
  recipe.calibration = {.source = scratch / "calibration.txt", .sample_count = 16, .sequence_length = 64};
  recipe.evaluation.sample_count = 0;
  return tasks::compress_model(scratch / "model", recipe, scratch / "study.h5", "cpu", {});
}

void LayerTest::open_last_layer() {
  driver.workspace.open_project(QString::fromStdString(scratch / "study.h5"));
  wait_until("the project", [this] { return get_selection().get_layer() != nullptr; });
  driver.press_keys(QKeySequence("Ctrl+2"));
  driver.select_item("layer_chooser", QString::fromStdString(get_selection().get_run()->layers.back().name));
  wait_until("the layer and the model", [this] {
    const auto& layer = get_selection().get_data();
    return layer && (layer->get_source(HeatmapKind::before) ||
                     !layer->get_unavailable_reason(HeatmapKind::before).ends_with("…"));
  });
}

ExpectedHeatmaps LayerTest::load_expected_heatmaps(const RunRecord& run, const LayerRecord& layer) const {
  const NamedTensors tensors = get_project().read_layer_tensors(run.id, layer);
  const Checkpoint model(scratch / "model");
  const TensorView original = model.get_raw_tensors().at(layer.name + ".weight");
  ExpectedHeatmaps heatmaps{layer.column_count};
  const float* next_kept_value = tensors.at(stored::kValues).as_span<float>().data();
  for (std::int64_t index = 0; index < layer.row_count * layer.column_count; ++index) {
    const bool is_kept = (tensors.at(stored::kMask).as_span<std::uint8_t>()[index / 8] >> (index % 8) & 1) != 0;
    const float before = original.as_span<float>()[index];
    const float after = is_kept ? *next_kept_value++ : 0;
    heatmaps.values[HeatmapKind::mask].push_back(is_kept ? 1 : 0);
    heatmaps.values[HeatmapKind::error].push_back(
        static_cast<float>(stored::decode_error(tensors.at(stored::kErrorCodes).as_span<std::uint8_t>()[index],
                                                tensors.at(stored::kMaxError).as_span<float>()[0])));
    heatmaps.values[HeatmapKind::saliency].push_back(
        before * before / tensors.at(stored::kInverseDiagonal).as_span<float>()[index % layer.column_count]);
    heatmaps.values[HeatmapKind::before].push_back(before);
    heatmaps.values[HeatmapKind::after].push_back(after);
    heatmaps.values[HeatmapKind::change].push_back(after - before);
  }
  return heatmaps;
}

views::HeatmapDisplay& LayerTest::wait_for_heatmap(const char* display) const {
  auto& found = driver.find_child<views::HeatmapDisplay>(display);
  wait_until(display, [&] {
    // A queued replot may resize the heatmap.
    QApplication::processEvents();
    return found.is_up_to_date();
  });
  return found;
}

void LayerTest::wait_for_notice(const char* display, const QString& fragment) const {
  wait_until(fragment.toStdString(), [&] {
    const auto* notice = qobject_cast<QLabel*>(driver.find_child<views::HeatmapDisplay>(display).currentWidget());
    return notice && notice->text().contains(fragment);
  });
}

QPoint LayerTest::get_weight_pixel(const views::HeatmapDisplay& display, const heatmaps::Position& weight) {
  const QRectF& region = get_selection().get_region();
  const QRectF area = display.get_heatmap_rect();
  const QPointF offset = views::to_rectangle(heatmaps::Region::from_position(weight)).center() - region.topLeft();
  return {qRound(area.x() + offset.x() / region.width() * area.width() - 0.5),
          qRound(area.y() + offset.y() / region.height() * area.height() - 0.5)};
}

QColor LayerTest::get_weight_color(const views::HeatmapDisplay& display, const heatmaps::Position& weight) {
  QApplication::processEvents();
  const int text_offset = qFloor(0.35 * display.get_heatmap_rect().height() / get_selection().get_region().height());
  return display.currentWidget()->grab().toImage().pixelColor(get_weight_pixel(display, weight) -
                                                              QPoint(0, text_offset));
}

void LayerTest::open_what_if_tab() const {
  QTabBar* tabs = driver.find_child<QTabWidget>("inspector").tabBar();
  QTest::mouseClick(tabs, Qt::LeftButton, {}, tabs->tabRect(1).center());
}

}  // namespace espalier::test
