#include <QAction>
#include <QCheckBox>
#include <QComboBox>
#include <QLineEdit>
#include <QTest>

#include "app/tasks/tasks.h"
#include "tests/gui/gui_fixtures.h"
#include "views/common/format.h"

namespace espalier::test {
namespace {

using testing::HasSubstr;

using RecipePanelTest = GuiTest;

TEST_F(RecipePanelTest, ValidatesWhileTyping) {
  prepare_run();
  driver.set_text("sparsity", "5:4");
  EXPECT_THAT(driver.get_label_text("recipe_problem"), HasSubstr("5:4"));
  EXPECT_FALSE(driver.is_action_enabled("run"));
  driver.set_text("sparsity", "37.5%");
  EXPECT_FALSE(driver.find_child("recipe_problem").isVisible());
  EXPECT_EQ(get_recipe().sparsity->fraction, 0.375);
  EXPECT_TRUE(driver.is_action_enabled("run"));
}

TEST_F(RecipePanelTest, EveryMethodHasValidDefaults) {
  for (const MethodInfo& method : get_methods()) {
    driver.select_item("method", views::to_qstring(method.display_name));
    EXPECT_EQ(get_recipe(), apply_default_compression({.method = method.method}));
    EXPECT_EQ(driver.find_child("sparsity").isEnabled(), method.can_prune);
    EXPECT_EQ(driver.find_child("bits").isEnabled(), method.can_quantize);
  }
}

TEST_F(RecipePanelTest, MethodChangePreservesSettings) {
  driver.select_item("bits", "3");
  driver.set_text("sparsity", "None");
  for (const char* method : {"GPTQ", "Refined", "RTN", "Refined"}) {
    driver.select_item("method", method);
    EXPECT_EQ(get_recipe().quantization, QuantScheme{.bits = 3}) << method;
    EXPECT_FALSE(get_recipe().sparsity) << method;
  }
  driver.set_text("sparsity", "2:4");
  driver.select_item("method", "SparseGPT");
  EXPECT_EQ(get_recipe(), (Recipe{Method::sparsegpt, parse_sparsity("2:4"), QuantScheme{.bits = 3}}));
  driver.select_item("method", "Wanda");
  EXPECT_EQ(get_recipe(), (Recipe{Method::wanda, parse_sparsity("2:4")}));
}

TEST_F(RecipePanelTest, UndoesAndRedoesPerField) {
  const Recipe first = get_recipe();
  EXPECT_FALSE(driver.is_action_enabled("undo"));
  driver.set_text("sparsity", "62.5%");
  const Recipe typed = get_recipe();
  driver.select_item("method", "GPTQ");
  const Recipe after_method_change = get_recipe();
  EXPECT_EQ(driver.find_child<QAction>("undo").text(), "&Undo the change of method");

  // A focused text field would consume the undo shortcuts.
  driver.find_child("seed").setFocus();
  driver.press_keys(QKeySequence("Ctrl+Z"));
  EXPECT_EQ(get_recipe(), typed);
  EXPECT_EQ(driver.find_child<QComboBox>("sparsity").currentText(), "62.5%");
  driver.press_keys(QKeySequence("Ctrl+Z"));
  EXPECT_EQ(get_recipe(), first);
  EXPECT_FALSE(driver.is_action_enabled("undo"));

  driver.press_keys(QKeySequence("Ctrl+Shift+Z"));
  driver.press_keys(QKeySequence("Ctrl+Shift+Z"));
  EXPECT_EQ(get_recipe(), after_method_change);
  EXPECT_EQ(driver.find_child<QComboBox>("method").currentText(), "GPTQ");
}

TEST_F(RecipePanelTest, RuntimeSetsDefaultsAndRejectsUnsupportedBits) {
  prepare_run();
  driver.select_item("target", "llama.cpp");
  EXPECT_EQ(get_recipe().runtime, Runtime::llama_cpp);
  EXPECT_EQ(get_recipe().sparsity, std::nullopt);
  EXPECT_EQ(get_recipe().quantization, (QuantScheme{.bits = 4, .group_size = 32, .symmetric = true}));
  EXPECT_TRUE(driver.find_child<QCheckBox>("symmetric").isChecked());

  driver.select_item("bits", "7");
  EXPECT_THAT(driver.get_label_text("recipe_problem"), HasSubstr("llama.cpp"));
  EXPECT_FALSE(driver.is_action_enabled("run"));
}

TEST_F(RecipePanelTest, EstimatedSizeMatchesRun) {
  prepare_run();
  const RunRecord stored = run_recipe("Magnitude", "2:4");
  const std::string sizes =
      ("Exports " + views::format_size(stored.reference_bytes) + " as " + views::format_size(stored.export_bytes))
          .toStdString();
  wait_until(sizes, [&] { return driver.get_label_text("estimate").contains(sizes); });
  EXPECT_THAT(driver.get_label_text("estimate"), testing::AllOf(HasSubstr("of memory"), HasSubstr("of disk")));
}

TEST_F(RecipePanelTest, RoundTripsAndRunsRecipeWithRulesAndFileSize) {
  prepare_run();
  driver.set_text("size_limit", "0.35 MB");
  driver.set_text("layer_rules", "layers.0.*.q_proj=skip");
  const Recipe typed = get_recipe();
  EXPECT_EQ(typed.file_size_limit, 350'000);
  driver.press_keys(QKeySequence("Ctrl+S"));
  driver.select_file(path_to_qstring(scratch / "recipe"));
  wait_until("the file", [&] { return std::filesystem::exists(scratch / "recipe.json"); });

  driver.set_text("size_limit", "");
  driver.set_text("sparsity", "2:4");
  driver.set_text("layer_rules", "");
  driver.press_keys(QKeySequence("Ctrl+L"));
  driver.select_file(path_to_qstring(scratch / "recipe.json"));
  wait_until("the recipe", [&] { return get_recipe() == typed; });

  const RunRecord stored = run_recipe();
  EXPECT_EQ(stored.recipe.method, Method::refined);
  EXPECT_EQ(stored.layers.front().sparsity, 0);
  EXPECT_THAT(stored.export_bytes, testing::AllOf(testing::Le(350'000), testing::Gt(330'000)));
}

TEST_F(RecipePanelTest, AllocatesFormatsForSizeAndTakesAnotherSizeFromTheCurve) {
  scratch.write("model/tokenizer_config.json", R"({"eos_token": "a"})");
  prepare_run();
  driver.select_item("target", "llama.cpp");
  driver.set_text("size_limit", "95 kB");
  EXPECT_TRUE(get_recipe().allocates_formats());
  const RunRecord stored = run_recipe();
  EXPECT_THAT(stored.export_bytes, testing::AllOf(testing::Le(95'000), testing::Gt(90'000)));
  wait_until("the formats", [&] { return driver.get_label_text("remarks").contains(describe_formats(stored.plan)); });

  click_tab("overview_tables", "Size");
  QWidget& plot = driver.find_child("size_curve");
  wait_until("the larger size", [&] {
    QTest::mouseClick(&plot, Qt::LeftButton, {}, {plot.width() - 20, plot.height() / 2});
    return get_recipe().file_size_limit > 100'000;
  });
  EXPECT_TRUE(get_recipe().allocates_formats());
}

TEST_F(RecipePanelTest, RunsWeightFormatAndImportsItsExport) {
  prepare_run();
  driver.select_item("target", "vllm");
  driver.select_item("weight_format", "W8A8 fp8");
  const RunRecord stored = run_recipe();
  EXPECT_EQ(describe_formats(stored.plan), "fp8");
  EXPECT_EQ(stored.plan.layers.front().config.activation_bits, 8);

  tasks::export_run(get_project().get_path(), stored.id, ExportFormat::compressed_tensors, scratch / "baseline", {});
  driver.find_child<QAction>("import").trigger();
  driver.set_text("import_path", path_to_qstring(scratch / "baseline"));
  driver.click_dialog_button("Import");
  wait_until("the import", [&] { return driver.get_label_text("activity") == "Finished baseline."; });
  const RunRecord imported = get_project().read_run({});
  EXPECT_EQ(imported.plan.layers, stored.plan.layers);
  EXPECT_EQ(imported.evaluations.at(0).metrics, stored.evaluations.at(0).metrics);
}

TEST_F(RecipePanelTest, ReportsUnavailableDevice) {
  driver.click("advanced");
  driver.set_text("device", "cuda:99");
  QTest::keyClick(driver.find_child("device").focusProxy(), Qt::Key_Return);
  wait_until("the warning", [&] { return driver.find_child("device_problem").isVisible(); });
  EXPECT_FALSE(driver.find_child("device_name").isVisible());
}

}  // namespace
}  // namespace espalier::test
