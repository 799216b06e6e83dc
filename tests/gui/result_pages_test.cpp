#include <QComboBox>
#include <QDialog>
#include <QHeaderView>
#include <QListWidget>
#include <QPlainTextEdit>
#include <QTableView>
#include <QTest>
#include <QTextDocumentFragment>
#include <QTextEdit>
#include <algorithm>
#include <cmath>
#include <set>

#include "app/tasks/tasks.h"
#include "core/project/run_analysis.h"
#include "tests/gui/gui_fixtures.h"
#include "views/common/format.h"
#include "views/curves/curves_view.h"
#include "views/overview/layer_grid.h"

namespace espalier::test {
namespace {

using testing::HasSubstr;

constexpr int kRelativeError = 2;

using OverviewPageTest = GuiTest;

TEST_F(OverviewPageTest, SortsAndFiltersLayers) {
  prepare_run();
  const RunRecord stored = run_recipe("Wanda", "50%");
  const QAbstractItemModel& layers = wait_for_table("layers", stored.layers.size());
  for (int row = 0; row < layers.rowCount(); ++row) {
    EXPECT_EQ(get_cell_text(layers, row, 0), stored.layers[row].name);
    EXPECT_TRUE(is_cell_near(layers, row, kRelativeError, stored.layers[row].relative_error));
  }

  QHeaderView* header = driver.find_child<QTableView>("layers").horizontalHeader();
  QTest::mouseClick(header->viewport(), Qt::LeftButton, {}, {header->sectionViewportPosition(kRelativeError) + 20, 5});
  EXPECT_EQ(get_cell_text(layers, 0, 0), std::ranges::max(stored.layers, {}, &LayerRecord::relative_error).name);

  driver.set_text("layer_filter", "1.*DOWN");
  ASSERT_EQ(layers.rowCount(), 1);
  EXPECT_EQ(driver.workspace.get_selection().get_layer_index(), 0);
  open_row("layers", 0);
  EXPECT_EQ(driver.workspace.get_selection().get_layer()->name, "model.layers.1.mlp.down_proj");
  EXPECT_FALSE(driver.find_child("layers").isVisible());
}

TEST_F(OverviewPageTest, ColorsLayerGridByMetric) {
  prepare_run();
  driver.set_text("layer_rules", "layers.0.*.q_proj=skip");
  const RunRecord stored = run_recipe("Magnitude", "50%");
  auto& grid = driver.find_child<views::LayerGrid>("grid");
  wait_until("the grid", [&] { return grid.height() == grid.sizeHint().height(); });
  const auto get_lightness = [&](const LayerRecord& layer) {
    return qGray(grid.grab().toImage().pixel(grid.get_layer_rect(layer).center().toPoint()));
  };
  const LayerRecord& skipped = stored.layers.front();
  const LayerRecord max_error_layer = std::ranges::max(stored.layers, {}, &LayerRecord::relative_error);

  for (const LayerRecord& layer : stored.layers) EXPECT_LE(get_lightness(layer), get_lightness(max_error_layer));
  EXPECT_LT(get_lightness(skipped), get_lightness(max_error_layer));
  driver.select_item("grid_coloring", "Bits");
  EXPECT_GT(get_lightness(skipped), get_lightness(max_error_layer));
  driver.select_item("grid_coloring", "Sparsity");
  EXPECT_LT(get_lightness(skipped), get_lightness(max_error_layer));

  QTest::mouseClick(&grid, Qt::LeftButton, {}, grid.get_layer_rect(max_error_layer).center().toPoint());
  EXPECT_EQ(*driver.workspace.get_selection().get_layer(), max_error_layer);
  EXPECT_FALSE(grid.isVisible());
}

TEST_F(OverviewPageTest, FoldsExpertsAndOpensTheirMap) {
  prepare_run({.intermediate_size = 32, .expert_count = 8});
  driver.set_text("expert_sparsity", "25%");
  const RunRecord stored = run_recipe("Magnitude", "50%");
  EXPECT_EQ(stored.recipe.expert_sparsity, 0.25);
  EXPECT_THAT(driver.get_label_text("router_change"), testing::EndsWith("%"));

  auto& grid = driver.find_child<views::LayerGrid>("grid");
  auto& map = driver.find_child<views::LayerGrid>("expert_map");
  wait_until("the grid", [&] { return grid.height() == grid.sizeHint().height(); });
  const LayerRecord& last_layer = stored.layers.back();
  const LayerRecord& other_expert = stored.layers.end()[-2];
  EXPECT_EQ(grid.get_layer_rect(last_layer), grid.get_layer_rect(other_expert));
  EXPECT_FALSE(map.isVisible());
  QTest::mouseClick(&grid, Qt::LeftButton, {}, grid.get_layer_rect(last_layer).center().toPoint());
  wait_until("the map", [&] { return map.isVisible() && map.height() == map.sizeHint().height(); });

  const auto get_token_count = [](const LayerRecord& layer) {
    return layer.is_removed ? 0 : layer.expert_usage.token_count;
  };
  const LayerRecord busiest = std::ranges::max(stored.layers, {}, get_token_count);
  const QPoint center = map.get_layer_rect(busiest).center().toPoint();
  EXPECT_EQ(map.grab().toImage().pixelColor(center), map.get_layer_color(busiest));
  QTest::mouseClick(&map, Qt::LeftButton, {}, center);
  EXPECT_EQ(driver.workspace.get_selection().get_layer()->expert_index, busiest.expert_index);
  EXPECT_EQ(driver.workspace.get_selection().get_layer()->block_index, busiest.block_index);
  EXPECT_FALSE(map.isVisible());
}

TEST_F(OverviewPageTest, PlotsErrorByBlock) {
  prepare_run();
  const RunRecord stored = run_recipe("Wanda", "50%");
  const double last_layer_error = load_evaluation_detail(get_project(), stored.id, stored.evaluations.at(0))
                                      ->output_errors.at(stored.layers.back().name);
  QWidget& plot = driver.find_child("depth");
  const QString expected_tooltip = "Block 1, accumulated: " + views::format_number(last_layer_error);
  int jitter = 0;
  wait_until(expected_tooltip.toStdString(), [&] {
    const QPoint last_block(plot.width() * 3 / 4 + ++jitter % 2, plot.height() / 2);
    QTest::mouseMove(driver.window.windowHandle(), plot.mapTo(&driver.window, last_block));
    return plot.toolTip().contains(expected_tooltip);
  });
}

TEST_F(OverviewPageTest, AblationRanksOverprunedLayerFirst) {
  prepare_run();
  driver.set_text("layer_rules", "layers.1.*.down_proj=95%");
  run_recipe("Magnitude", "5%");
  click_tab("overview_tables", "Ablation");
  driver.click("find_damage_button");
  driver.wait_until_idle();

  const std::vector<Ablation> stored = get_project().read_run(std::nullopt).ablations;
  const QAbstractItemModel& ranking = wait_for_table("damage", 2 + 7);
  for (int row = 0; row < ranking.rowCount(); ++row)
    EXPECT_TRUE(is_cell_near(ranking, row, 1, stored.at(row).kl_recovered));
  EXPECT_THAT((std::vector{get_cell_text(ranking, 0, 0), get_cell_text(ranking, 1, 0)}),
              testing::UnorderedElementsAre("block 1", "every down_proj"));
  open_row("damage", 0);
  EXPECT_THAT(driver.workspace.get_selection().get_layer()->name, HasSubstr("layers.1.mlp.down_proj"));
}

using testing::ElementsAre;
using testing::StartsWith;
using views::CostMetric;

RunRecord make_evaluated_run(const std::string& model, Method method, const char* sparsity,
                             std::optional<int> bits = {}) {
  RunRecord run{
      .model = {.name = model}, .parameter_count = std::ssize(model) * 1'000'000, .recipe = {.method = method}};
  if (sparsity) run.recipe.sparsity = parse_sparsity(sparsity);
  if (bits) run.recipe.quantization = QuantScheme{.bits = *bits};
  const double fraction = run.recipe.sparsity.value_or(Sparsity{}).fraction;
  run.layers = {
      {.row_count = 1, .column_count = 1, .sparsity = fraction, .bits_per_weight = bits.value_or(16) * (1 - fraction)}};
  run.export_bytes = std::llround(1e6 * run.get_mean_bits_per_weight());
  run.evaluations = {
      {.data_hash = "abc",
       .sequence_length = 64,
       .metrics = {{&espalier::metrics::kPerplexity, {.value = 20, .standard_error = std::log(2), .reference = 10}},
                   {&espalier::metrics::kKl, {}}}}};
  return run;
}

/// Returns each curve's label and x coordinates. An asterisk marks an N:M point.
std::vector<std::string> describe_curves(const std::vector<RunRecord>& runs, CostMetric cost) {
  std::vector<std::string> lines;
  for (const views::Curve& curve : views::collect_curves(runs, {views::get_protocols(runs[0])[0].key, cost}).curves) {
    std::string& line = lines.emplace_back(curve.label.toStdString() + ':');
    for (const views::RunPoint& point : curve.points) {
      line += fmt::format(" {:g}{}", point.cost, point.pattern.isEmpty() ? "" : "*");
    }
  }
  return lines;
}

TEST(CurveData, GroupsRunsThatDifferOnlyInX) {
  std::vector runs{
      make_evaluated_run("m", Method::sparsegpt, "75%"),    make_evaluated_run("m", Method::sparsegpt, "25%"),
      make_evaluated_run("m", Method::sparsegpt, "2:4"),    make_evaluated_run("m", Method::sparsegpt, "50%", 4),
      make_evaluated_run("m", Method::gptq, nullptr, 4),    make_evaluated_run("m", Method::gptq, nullptr, 3),
      make_evaluated_run("m", Method::sparsegpt, "50%", 8), make_evaluated_run("m", Method::sparsegpt, "50%")};
  runs.back().recipe.calibration.sample_count = 2;
  EXPECT_THAT(describe_curves(runs, CostMetric::sparsity),
              ElementsAre("SparseGPT: 25 50* 75", "SparseGPT 4 bits: 50", "GPTQ 4 bits: 0", "GPTQ 3 bits: 0",
                          "SparseGPT 8 bits: 50", "SparseGPT (other settings, 2): 50"));
  runs.pop_back();
  EXPECT_THAT(describe_curves(runs, CostMetric::bits),
              ElementsAre("SparseGPT: 4 8* 12", "SparseGPT 50%: 2 4", "GPTQ: 3 4"));
  EXPECT_THAT(describe_curves(runs, CostMetric::file_size),
              ElementsAre("SparseGPT: 4 8* 12", "SparseGPT 4 bits: 2", "GPTQ: 3 4", "SparseGPT 8 bits: 4"));
}

TEST(CurveData, GroupsModelsOnlyOnParameterAxis) {
  const std::vector runs{make_evaluated_run("large", Method::wanda, "2:4"),
                         make_evaluated_run("s", Method::wanda, "2:4")};
  EXPECT_THAT(describe_curves(runs, CostMetric::parameters), ElementsAre("Wanda 2:4: 1 5"));
  EXPECT_THAT(describe_curves(runs, CostMetric::sparsity), ElementsAre("Wanda, large: 50*", "Wanda, s: 50*"));
}

TEST(CurveData, FiltersByProtocolWithStandardErrorBars) {
  std::vector runs(3, make_evaluated_run("m", Method::wanda, "50%"));
  runs[1].evaluations[0].data_hash = "other";
  runs[2].evaluations[0].sequence_length = 32;
  const views::CurveSet curve_set = views::collect_curves(runs, {views::get_protocols(runs[0])[0].key});
  ASSERT_EQ(curve_set.curves.at(0).points.size(), 1);
  EXPECT_DOUBLE_EQ(curve_set.curves[0].points[0].low, 10);
  EXPECT_DOUBLE_EQ(curve_set.curves[0].points[0].high, 40);
  EXPECT_EQ(curve_set.baselines.at(0).score, 10);
}

using CurvesPageTest = GuiTest;

TEST_F(CurvesPageTest, SweepsTwoModelsAndSelectsClickedRun) {
  prepare_run();
  driver.select_item("method", "Wanda");
  driver.click("sweep");
  driver.set_text("sweep_models", path_to_qstring(scratch / "model") + '\n' +
                                      path_to_qstring(save_random_model(scratch / "deeper", {.block_count = 3})));
  driver.set_text("sweep_sparsities", "30%, 5:4");
  EXPECT_THAT(driver.get_label_text("sweep_problem"), HasSubstr("5:4"));
  driver.set_text("sweep_sparsities", "30%, 60% 2:4");
  driver.toggle_checkbox("sweep_magnitude");
  driver.toggle_checkbox("sweep_keeps_weights");
  EXPECT_THAT(driver.get_label_text("sweep_plan"), StartsWith("12 runs"));
  driver.click_dialog_button("Start");
  EXPECT_EQ(driver.find_child<QListWidget>("queue").count(), 1 + 12);
  driver.wait_until_idle();

  const std::vector<RunRecord> stored = get_project().list_runs();
  ASSERT_EQ(stored.size(), 12);
  const QAbstractItemModel& points = wait_for_table("curve_points", 12);
  std::set<std::string> lines;
  for (int row = 0; row < points.rowCount(); ++row) {
    lines.insert(get_cell_text(points, row, 0));
    const auto run = std::ranges::find_if(stored, [&](const RunRecord& candidate) {
      return get_run_title(candidate) == get_cell_text(points, row, 1) &&
             candidate.model.name.ends_with(get_cell_text(points, row, 2));
    });
    ASSERT_NE(run, stored.end());
    EXPECT_FALSE(run->has_weights);
    EXPECT_TRUE(is_cell_near(points, row, 3, 100 * run->get_mean_sparsity()));
    EXPECT_TRUE(is_cell_near(points, row, 4, run->evaluations.at(0).at(espalier::metrics::kPerplexity).value));
  }
  EXPECT_THAT(lines, ElementsAre("Magnitude, deeper", "Magnitude, model", "Wanda, deeper", "Wanda, model"));

  const auto& view = *driver.window.findChild<views::CurvesView*>();
  const RunRecord& expected = stored[1];
  QWidget& plot = driver.find_child("curves");
  plot.grab();
  QTest::mouseClick(&plot, Qt::LeftButton, {}, view.get_pixel_position(expected.id).value());
  EXPECT_EQ(driver.workspace.get_selection().get_run()->id, expected.id);
  EXPECT_TRUE(driver.find_child("grid").isVisible());
  EXPECT_FALSE(driver.is_action_enabled("export"));
}

TEST_F(CurvesPageTest, PlotsNewRunsPerProtocol) {
  prepare_run();
  run_recipe("Wanda", "30%");
  click_tab("views", "Curves");
  wait_for_table("curve_points", 1);
  run_recipe("Wanda", "60%");
  wait_for_table("curve_points", 2);

  driver.set_text("evaluation_count", "2");
  const RunRecord fewer_sequences_run = run_recipe("Wanda", "70%");
  EXPECT_TRUE(is_cell_near(wait_for_table("curve_points", 1), 0, 4,
                           fewer_sequences_run.evaluations.at(0).at(espalier::metrics::kPerplexity).value));
  EXPECT_THAT(driver.get_label_text("curve_note"), HasSubstr("2 runs"));
  EXPECT_EQ(driver.find_child<QComboBox>("curve_protocol").count(), 2);
}

class ComparePageTest : public GuiTest {
 protected:
  void SetUp() override {
    prepare_run();
    first_run = run_recipe("Magnitude", "30%");
    second_run = run_recipe("SparseGPT", "70%");
    click_tab("views", "Compare");
  }

  EvaluationDetail load_run_detail(const RunRecord& run) const {
    return load_evaluation_detail(get_project(), run.id, run.evaluations.at(0)).value();
  }

  RunRecord first_run;
  RunRecord second_run;
};

TEST_F(ComparePageTest, ShowsRecipeMetricAndLayerDifferences) {
  const QAbstractItemModel& settings = wait_for_table("setting_differences", 2);
  EXPECT_EQ(get_cell_text(settings, 1, 1) + " " + get_cell_text(settings, 1, 2), "30% 70%");
  const QAbstractItemModel& metrics = wait_for_table("compared_figures", 6);
  EXPECT_TRUE(is_cell_near(metrics, 1, 1, first_run.evaluations.at(0).at(espalier::metrics::kKl).value));
  EXPECT_TRUE(is_cell_near(metrics, 1, 2, second_run.evaluations.at(0).at(espalier::metrics::kKl).value));

  const QAbstractItemModel& layers = wait_for_table("layer_changes", first_run.layers.size());
  for (int row = 0; row < layers.rowCount(); ++row) {
    EXPECT_TRUE(
        is_cell_near(layers, row, 1, load_run_detail(first_run).output_errors.at(get_cell_text(layers, row, 0))));
    EXPECT_TRUE(
        is_cell_near(layers, row, 2, load_run_detail(second_run).output_errors.at(get_cell_text(layers, row, 0))));
  }
  open_row("layer_changes", 4);
  EXPECT_EQ(*driver.workspace.get_selection().get_layer(), second_run.layers[4]);
  EXPECT_FALSE(driver.find_child("layer_changes").isVisible());

  driver.select_item("compare_first", "SparseGPT");
  wait_for_table("setting_differences", 0);
}

TEST_F(ComparePageTest, ColorsTokensByKl) {
  click_tab("compare_tabs", "Text");
  const auto& text = driver.find_child<QTextEdit>("tokens");
  wait_until("the text", [&] { return !text.toPlainText().isEmpty(); });
  driver.click("worst_token");

  const std::vector<TokenMetrics> tokens = load_run_detail(second_run).tokens;
  const auto max_kl_token = std::ranges::max_element(tokens, {}, &TokenMetrics::kl);
  const auto sequence_start =
      max_kl_token - (max_kl_token - tokens.begin()) % second_run.evaluations.at(0).sequence_length;
  std::string sequence_text;
  for (auto token = sequence_start; token != sequence_start + second_run.evaluations[0].sequence_length; ++token)
    sequence_text += token->text;
  EXPECT_EQ(text.toPlainText().toStdString(), sequence_text);
  EXPECT_EQ(text.textCursor().selection().toPlainText().toStdString(), max_kl_token->text);

  const QTextCharFormat format = text.textCursor().charFormat();
  EXPECT_THAT(format.toolTip().toStdString(), HasSubstr("B " + views::format_number(max_kl_token->kl).toStdString()));
  QTextCursor first_token_cursor(text.document());
  first_token_cursor.setPosition(1);
  EXPECT_LT(format.background().color().lightness(), first_token_cursor.charFormat().background().color().lightness());
}

TEST_F(ComparePageTest, GeneratesTextForEachModel) {
  click_tab("compare_tabs", "Prompt");
  driver.set_text("prompt", "<b>once");
  driver.set_text("prompt_tokens", "8");
  driver.click("continue_prompt");
  driver.wait_until_idle();

  const engine::Continuations expected = tasks::generate_text(get_project().get_path(), {first_run.id, second_run.id},
                                                              {.prompt = "<b>once", .max_new_tokens = 8}, {}, {});
  for (int column = 0; column < 3; ++column) {
    const QPlainTextEdit expected_editor("<b>once" + views::to_qstring(expected.at(column)));
    EXPECT_EQ(driver.find_child<QPlainTextEdit>(fmt::format("continuation_{}", column).c_str()).toPlainText(),
              expected_editor.toPlainText());
  }
}

}  // namespace

}  // namespace espalier::test
