#include <QAbstractButton>
#include <QApplication>
#include <QComboBox>
#include <QLabel>
#include <QSlider>
#include <QStyle>
#include <QTest>
#include <QTreeWidget>
#include <QWheelEvent>
#include <numeric>

#include "app/gui/pages/compare_page.h"
#include "core/project/run_writer.h"
#include "tests/gui/gui_fixtures.h"
#include "tests/support/synthetic_layer.h"
#include "views/common/format.h"

namespace espalier::test {
namespace {

using LayerViewTest = LayerTest;
using heatmaps::HeatmapKind;
using testing::HasSubstr;

Recipe make_pruning_recipe(const char* sparsity, Method method = Method::sparsegpt) {
  return {.method = method, .sparsity = parse_sparsity(sparsity)};
}

std::string format_value(double value) {
  return views::format_number(value).toStdString();
}

int compute_color_distance(const QColor& first, const QColor& second) {
  return std::abs(first.red() - second.red()) + std::abs(first.green() - second.green()) +
         std::abs(first.blue() - second.blue());
}

heatmaps::Position find_argmax(const std::vector<float>& values, std::int64_t columns) {
  const std::int64_t index = std::ranges::max_element(values) - values.begin();
  return {index / columns, index % columns};
}

TEST_F(LayerViewTest, HeatmapsMatchStoredValues) {
  const RunRecord run = add_run(make_pruning_recipe("2:4"));
  const ExpectedHeatmaps expected = load_expected_heatmaps(run, run.layers.back());
  open_last_layer();
  EXPECT_EQ(driver.find_child<QAbstractButton>("marks").text(), "Mark 2:4 groups");
  const views::HeatmapDisplay& left = wait_for_heatmap("left_map");
  QTest::mouseClick(left.currentWidget(), Qt::LeftButton, {}, get_weight_pixel(left, {33, 81}));
  QTest::keyClick(left.currentWidget(), Qt::Key_Return);
  ASSERT_EQ(get_selection().get_weight(), (heatmaps::Position{33, 81}));

  for (const HeatmapKind kind : heatmaps::kHeatmapKinds) {
    const views::HeatmapStyle& style = views::get_heatmap_style(kind);
    SCOPED_TRACE(style.title);
    const auto format_cell = [&](float value) {
      return kind != HeatmapKind::mask ? format_value(value) : value > 0 ? "kept" : "pruned";
    };
    driver.select_item("right_kind", style.title);
    const views::HeatmapDisplay& right = wait_for_heatmap("right_map");
    const views::TileImage& tile = right.get_frame().tile;
    for (const heatmaps::Position weight : {heatmaps::Position{31, 80}, {31, 81}, {35, 81}, {36, 82}}) {
      const float value = expected.at(kind, weight);
      const heatmaps::Region extent = views::to_region(tile.extent);
      EXPECT_EQ(
          tile.value_labels.at((weight.row - extent.top) * extent.get_column_count() + weight.column - extent.left)
              .toStdString(),
          format_cell(value));
      EXPECT_LE(compute_color_distance(get_weight_color(right, weight), tile.scale.get_color(value)), 6);
    }
    EXPECT_EQ(driver.get_label_text(qPrintable("weight_" + QString(style.short_title).toLower())),
              format_cell(expected.at(kind, {33, 81})));
  }

  QTest::mouseMove(driver.window.windowHandle(), left.mapTo(&driver.window, get_weight_pixel(left, {34, 80})));
  EXPECT_THAT(driver.get_label_text("readout"),
              testing::AllOf(testing::StartsWith("Row 34, column 80: "),
                             HasSubstr("error " + format_value(expected.at(HeatmapKind::error, {34, 80})) + ","),
                             HasSubstr("before " + format_value(expected.at(HeatmapKind::before, {34, 80})) + ",")));
}

TEST_F(LayerViewTest, HeatmapsShareZoomAndPan) {
  const RunRecord run = add_run(make_pruning_recipe("0.5"));
  open_last_layer();
  const views::HeatmapDisplay& left = wait_for_heatmap("left_map");
  QWidget* heatmap = left.currentWidget();
  const QPoint mouse_position = get_weight_pixel(left, {20, 100});
  QWheelEvent wheel(mouse_position, heatmap->mapToGlobal(mouse_position), {},
                    {0, 3 * QWheelEvent::DefaultDeltasPerStep}, {}, {}, Qt::NoScrollPhase, false);
  QApplication::sendEvent(heatmap, &wheel);
  const QRectF zoomed = get_selection().get_region();
  EXPECT_LT(zoomed.width(), get_selection().get_layer_bounds().width() / 2);
  EXPECT_LE((get_weight_pixel(left, {20, 100}) - mouse_position).manhattanLength(), 3);

  QTest::mousePress(heatmap, Qt::LeftButton, {}, mouse_position);
  QTest::mouseMove(heatmap, mouse_position - QPoint(60, 0));
  QTest::mouseRelease(heatmap, Qt::LeftButton, {}, mouse_position - QPoint(60, 0));
  EXPECT_NEAR(get_selection().get_region().x(), zoomed.x() + 60 * zoomed.width() / left.get_heatmap_rect().width(),
              1e-6);
  EXPECT_FALSE(get_selection().get_weight());
  QTest::keyClick(heatmap, Qt::Key_Down);
  EXPECT_GT(get_selection().get_region().y(), zoomed.y());
  EXPECT_EQ(wait_for_heatmap("right_map").get_frame().request.region, get_selection().get_region());

  QTest::keyClick(heatmap, Qt::Key_Right, Qt::ShiftModifier);
  const heatmaps::Position first = get_selection().get_weight().value();
  QTest::keyClick(heatmap, Qt::Key_Right, Qt::ShiftModifier);
  EXPECT_EQ(get_selection().get_weight(), (heatmaps::Position{first.row, first.column + 1}));

  heatmap->setFocus();
  driver.press_keys(Qt::Key_Home);
  wait_until("the whole layer", [&] { return get_selection().get_region() == get_selection().get_layer_bounds(); });
  driver.press_keys(Qt::Key_PageUp);
  wait_until("the previous layer", [&] { return get_selection().get_layer()->name != run.layers.back().name; });
  EXPECT_EQ(wait_for_heatmap("left_map").get_frame().map->get_bounds().get_row_count(), run.layers.end()[-2].row_count);
}

TEST_F(LayerViewTest, ColorScaleUsesEnteredRange) {
  const RunRecord run = add_run(make_pruning_recipe("0.5"));
  const ExpectedHeatmaps expected = load_expected_heatmaps(run, run.layers.back());
  open_last_layer();
  const auto get_scale = [&] { return wait_for_heatmap("right_map").get_frame().tile.scale; };
  const auto enter_value = [&](const char* field, const QString& text) {
    driver.set_text(field, text);
    QTest::keyClick(&driver.find_child(field), Qt::Key_Return);
  };
  const float max_error = std::ranges::max(expected.values.at(HeatmapKind::error));
  EXPECT_TRUE(get_scale().is_logarithmic());
  EXPECT_EQ(get_scale().get_high(), max_error);

  enter_value("right_low", "1e-9");
  enter_value("right_high", "0,25");
  EXPECT_FLOAT_EQ(get_scale().get_low(), 1e-9F);
  EXPECT_EQ(get_scale().get_high(), 0.25);
  enter_value("right_low", "3");
  EXPECT_LT(get_scale().get_low(), 0.25);

  enter_value("right_high", "none");
  QTest::keyClick(&driver.find_child("right_log"), Qt::Key_Space);
  EXPECT_FALSE(get_scale().is_logarithmic());
  EXPECT_EQ(get_scale().get_low(), 0);
  EXPECT_EQ(get_scale().get_high(), max_error);
}

TEST_F(LayerViewTest, NavigatesToMaxErrorChannelAndWeight) {
  const RunRecord run = add_run(make_pruning_recipe("0.5"));
  const LayerRecord& layer = run.layers.back();
  const ExpectedHeatmaps expected = load_expected_heatmaps(run, layer);
  const std::vector<float>& errors = expected.values.at(HeatmapKind::error);
  std::vector<float> column_errors(layer.column_count);
  for (std::size_t index = 0; index < errors.size(); ++index)
    column_errors[index % layer.column_count] += errors[index];
  const std::int64_t column = find_argmax(column_errors, layer.column_count).column;
  float max_error = 0;
  for (std::int64_t row = 0; row < layer.row_count; ++row)
    max_error = std::max(max_error, expected.at(HeatmapKind::error, {row, column}));
  const double total = std::accumulate(errors.begin(), errors.end(), 0.0);

  open_last_layer();
  auto& channels = driver.find_child<QTreeWidget>("worst_channels");
  EXPECT_EQ(channels.topLevelItem(0)->text(0), QString("Column %1").arg(column));
  EXPECT_EQ(channels.topLevelItem(0)->text(1), views::format_percent(column_errors[column] / total));
  wait_until("the channel list layout", [&] { return channels.height() >= channels.sizeHint().height(); });
  QTest::mouseClick(channels.viewport(), Qt::LeftButton, {},
                    channels.visualItemRect(channels.topLevelItem(0)).center());
  EXPECT_EQ(get_selection().get_weight().value().column, column);
  EXPECT_EQ(driver.get_label_text("weight_error"), format_value(max_error));

  const heatmaps::Region region = views::to_region(get_selection().get_region());
  const double visible_error =
      std::accumulate(column_errors.begin() + region.left, column_errors.begin() + region.right, 0.0);
  wait_until("the region metrics", [&] { return driver.get_label_text("region_error").ends_with('%'); });
  EXPECT_NEAR(std::stod(driver.get_label_text("region_error")), 100 * visible_error / total, 0.051);

  driver.click("close_up");
  EXPECT_FALSE(wait_for_heatmap("right_map").get_frame().tile.value_labels.isEmpty());
  driver.click("whole_layer");
  driver.click("worst_weight");
  EXPECT_EQ(driver.get_label_text("weight_error"), format_value(std::ranges::max(errors)));
  driver.click("worst_channel");
  driver.click("worst_channel");
  EXPECT_EQ(QString("Column %1").arg(get_selection().get_weight()->column), channels.topLevelItem(1)->text(0));
}

TEST_F(LayerViewTest, HandlesMissingModelAndWeights) {
  const RunRecord run = add_run(make_pruning_recipe("0.5"));
  get_project().discard_weights(run.id);
  std::filesystem::rename(scratch / "model", scratch / "moved");
  open_last_layer();
  EXPECT_NEAR(wait_for_heatmap("left_map").get_frame().map->get_total(), 64 * 160 * (1 - run.layers.back().sparsity),
              1e-6);
  EXPECT_NEAR(wait_for_heatmap("right_map").get_frame().map->get_total(), run.layers.back().error,
              0.01 * run.layers.back().error);
  driver.select_item("left_kind", "Weights before");
  wait_for_notice("left_map", "requires the run's reference model");
  driver.select_item("right_kind", "Weights after");
  wait_for_notice("right_map", "discarded");
  open_what_if_tab();
  EXPECT_THAT(driver.get_label_text("what_if_status"), HasSubstr("discarded"));
}

TEST_F(LayerViewTest, QuantizedLayerDefaultsToWeights) {
  add_run({.method = Method::gptq, .quantization = QuantScheme{.bits = 3}});
  open_last_layer();
  EXPECT_EQ(driver.find_child<QComboBox>("left_kind").currentText(), "Weights after");
  EXPECT_EQ(driver.find_child<QAbstractButton>("marks").text(), "Mark quantization groups of 32");
  driver.click("worst_weight");
  const double steps =
      std::stod(driver.get_label_text("weight_after")) / std::stod(driver.get_label_text("weight_step"));
  EXPECT_NEAR(steps, std::round(steps), 0.1);
  driver.select_item("left_kind", "Mask");
  wait_for_notice("left_map", "no mask");
}

TEST_F(LayerViewTest, MaskDifferenceMatchesStoredMasks) {
  const RunRecord run_a = add_run(make_pruning_recipe("0.3"));
  const RunRecord run_b = add_run(make_pruning_recipe("0.6", Method::magnitude));
  const ExpectedHeatmaps heatmaps_a = load_expected_heatmaps(run_a, run_a.layers.back());
  const ExpectedHeatmaps heatmaps_b = load_expected_heatmaps(run_b, run_b.layers.back());
  open_last_layer();
  gui::MaskDifferencePanel difference(driver.workspace);
  difference.show_runs(run_a, run_b);
  difference.resize(900, 700);
  difference.show();
  const auto& display = *difference.findChild<views::HeatmapDisplay*>();
  wait_until("the difference", [&] { return display.is_up_to_date(); });

  std::map<QString, double> fractions;
  const auto get_category = [&](const heatmaps::Position& weight) {
    if (heatmaps_a.at(HeatmapKind::mask, weight) > 0)
      return QString(heatmaps_b.at(HeatmapKind::mask, weight) > 0 ? "both" : "only A");
    return QString(heatmaps_b.at(HeatmapKind::mask, weight) > 0 ? "only B" : "neither");
  };
  for (std::int64_t index = 0; index < std::int64_t{64} * 160; ++index)
    fractions[get_category({index / 160, index % 160})] += 1.0 / (64 * 160);
  ASSERT_EQ(fractions.size(), 4);
  for (const views::HeatmapCategory& key : views::get_mask_difference_style().categories) {
    const QString name = key.name;
    const QString label_text = difference.findChild<QLabel*>("kept_in_" + name.toLower().replace(' ', '_'))->text();
    EXPECT_NEAR(label_text.section(' ', -1).chopped(1).toDouble(), 100 * fractions[name], 0.051);
    for (std::int64_t column = 40; column < 60; ++column) {
      EXPECT_EQ(get_weight_color(display, {9, column}) == QColor(key.color), get_category({9, column}) == name);
    }
  }
}

class LayerPreviewTest : public LayerTest {
 protected:
  void wait_for_status(const std::string& fragment) const {
    wait_until(fragment, [&] { return driver.get_label_text("what_if_status").contains(fragment); });
  }

  /// Returns the center of the slider handle at `value`.
  static QPoint get_handle_position(const QSlider& slider, int value) {
    const int length = slider.style()->pixelMetric(QStyle::PM_SliderLength, nullptr, &slider);
    return {QStyle::sliderPositionFromValue(slider.minimum(), slider.maximum(), value, slider.width() - length) +
                length / 2,
            slider.height() / 2};
  }

  double get_displayed_sparsity() const {
    const heatmaps::Heatmap& mask = *wait_for_heatmap("left_map").get_frame().map;
    return 1 - mask.get_total() / static_cast<double>(mask.get_bounds().size());
  }
};

TEST_F(LayerPreviewTest, SliderResultMatchesRerun) {
  const RunRecord run = add_run({.method = Method::wanda, .sparsity = parse_sparsity("0.5")});
  open_last_layer();
  open_what_if_tab();
  wait_for_status("Drag a slider");
  EXPECT_FALSE(driver.find_child("what_if_bits").isEnabled());
  EXPECT_EQ(driver.get_label_text("as_run_error"),
            views::format_number(run.layers.back().relative_error).toStdString());

  auto& slider = driver.find_child<QSlider>("what_if_sparsity");
  QTest::mousePress(&slider, Qt::LeftButton, {}, get_handle_position(slider, 50));
  double last_error = 0;
  for (const int percent : {20, 60, 80}) {
    // Each intermediate request is superseded by the next.
    for (int intermediate = percent - 5; intermediate <= percent; ++intermediate) {
      QTest::mouseMove(&slider, get_handle_position(slider, intermediate));
    }
    ASSERT_EQ(slider.value(), percent);
    wait_until("the preview", [&] { return std::abs(get_displayed_sparsity() - percent / 100.0) < 0.002; });
    EXPECT_THAT(driver.get_label_text("what_if_status"), HasSubstr("Preview from one OBS pass"));
    EXPECT_THAT(wait_for_heatmap("right_map").currentWidget()->accessibleName().toStdString(), HasSubstr("(preview)"));
    const double error = std::stod(driver.get_label_text("what_if_error"));
    EXPECT_GT(error, last_error);
    last_error = error;
  }
  QTest::mouseRelease(&slider, Qt::LeftButton, {}, get_handle_position(slider, 80));
  wait_for_status("Solved by Wanda");

  const Recipe before = driver.workspace.get_recipe_draft().value();
  driver.click("what_if_apply");
  const Recipe applied = driver.workspace.get_recipe_draft().value();
  EXPECT_THAT(applied.layer_rules, testing::ElementsAre(testing::Field(&LayerRule::sparsity, parse_sparsity("0.8"))));
  const RunRecord rerun = add_run(applied);
  EXPECT_EQ(driver.get_label_text("what_if_error"),
            views::format_number(rerun.layers.back().relative_error).toStdString());
  const views::HeatmapDisplay& mask = wait_for_heatmap("left_map");
  EXPECT_EQ(mask.get_frame().map->make_tile(mask.get_frame().map->get_bounds(), 1000, 1000).values,
            load_expected_heatmaps(rerun, rerun.layers.back()).values.at(HeatmapKind::mask));

  driver.press_keys(QKeySequence::Undo);
  EXPECT_EQ(driver.workspace.get_recipe_draft().value(), before);
  driver.click("what_if_reset");
  EXPECT_EQ(get_selection().get_data(), get_selection().get_stored_data());
  EXPECT_EQ(get_displayed_sparsity(), 0.5);
}

TEST_F(LayerPreviewTest, ApplyExtendsRunRecipe) {
  const RunRecord run = add_run({.method = Method::wanda, .sparsity = parse_sparsity("0.5")});
  driver.workspace.get_recipe_draft().push_edit(apply_default_compression({.method = Method::gptq}), "another recipe");
  open_last_layer();
  open_what_if_tab();
  driver.select_item("what_if_pattern", "2:4");
  wait_for_status("Solved by Wanda");
  driver.click("what_if_apply");
  Recipe expected = run.recipe;
  expected.layer_rules = {{.pattern = run.layers.back().name, .sparsity = parse_sparsity("2:4")}};
  EXPECT_EQ(driver.workspace.get_recipe_draft().value(), expected);

  expected.layer_rules.push_back(parse_layer_rule("q_proj=skip"));
  const auto add_rule = [&](Recipe recipe) {
    recipe.layer_rules.push_back(expected.layer_rules.back());
    return recipe;
  };
  driver.workspace.apply_layer_rule(add_rule, "a second rule");
  EXPECT_EQ(driver.workspace.get_recipe_draft().value(), expected);
}

TEST_F(LayerPreviewTest, KeyboardSettingsMatchRerunAndResetOnLayerChange) {
  const RunRecord run = add_run({.method = Method::sparsegpt, .sparsity = parse_sparsity("0.3")});
  open_last_layer();
  open_what_if_tab();
  // Change the settings before the layer's solver is initialized.
  driver.select_item("what_if_pattern", "2:4");
  for (int step = 0; step < 6; ++step) QTest::keyClick(&driver.find_child("what_if_bits"), Qt::Key_Left);
  EXPECT_EQ(driver.get_label_text("what_if_bits_text"), "3");
  wait_for_status("Solved by SparseGPT");

  driver.click("what_if_apply");
  const LayerRecord rerun = add_run(driver.workspace.get_recipe_draft().value()).layers.back();
  EXPECT_EQ(driver.get_label_text("what_if_error"), views::format_number(rerun.relative_error).toStdString());
  EXPECT_EQ(driver.get_label_text("what_if_size"), views::format_number(rerun.bits_per_weight).toStdString());
  EXPECT_EQ(driver.get_label_text("what_if_pruned"), "50.0%");

  driver.click("previous_layer");
  wait_for_status("Drag a slider");
  EXPECT_NEAR(get_displayed_sparsity(), run.layers.end()[-2].sparsity, 1e-9);
  EXPECT_FALSE(driver.find_child("what_if_apply").isEnabled());
}

TEST_F(LayerPreviewTest, AppliesSamLayerBits) {
  RunRecord run{.model = {.name = "no/model"}, .kind = ModelKind::sam, .block_count = 1};
  run.recipe = apply_default_compression({}, ModelKind::sam);
  const LayerRecord layer{
      .name = "vision_encoder.layers.0.mlp.lin1", .row_count = 48, .column_count = 32, .bits_per_weight = 6.75};
  run.recipe.sam.activation_bits = 6;
  run.plan = make_plan(run.recipe, {{.module = layer.name, .rows = layer.row_count, .columns = layer.column_count}});
  NamedTensors tensors = make_synthetic_layer(layer, true);
  tensors.erase(stored::kMask);
  TensorView images = generate_tensor(DataType::i32, 1, [] { return 0; });
  images.shape = {1, 1};
  {
    RunWriter writer(Project::open_or_create(scratch / "study.h5"), run, images);
    writer.add_block({{layer, tensors}}, 1);
    writer.mark_done(1);
  }
  open_last_layer();
  driver.select_item("right_kind", "Weights before");
  EXPECT_EQ(wait_for_heatmap("right_map").get_frame().map->get_source()->get_value({0, 0}),
            std::bit_cast<float>(std::uint32_t{tensors.at(stored::kOriginal).as_span<std::uint16_t>()[0]} << 16));

  open_what_if_tab();
  EXPECT_FALSE(driver.find_child("what_if_sparsity").isVisible());
  EXPECT_EQ(driver.get_label_text("layer_weight_bits_text"), "6");
  QTest::keyClick(&driver.find_child("layer_weight_bits"), Qt::Key_Right);
  QTest::keyClick(&driver.find_child("layer_activation_bits"), Qt::Key_Left);
  driver.click("layer_bits_apply");
  QTest::keyClick(&driver.find_child("layer_weight_bits"), Qt::Key_Right);
  driver.click("layer_bits_apply");
  EXPECT_THAT(driver.workspace.get_recipe_draft().value().layer_rules,
              testing::ElementsAre(LayerRule{.pattern = layer.name, .bits = 8, .activation_bits = 5}));
}

}  // namespace

}  // namespace espalier::test
