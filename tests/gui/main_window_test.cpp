#include <QAction>
#include <QApplication>
#include <QComboBox>
#include <QMenu>
#include <QMessageBox>
#include <QTest>
#include <algorithm>
#include <array>
#include <latch>
#include <random>

#include "app/gui/common/paths.h"
#include "app/tasks/tasks.h"
#include "core/config/run_record.h"
#include "core/io/checkpoint.h"
#include "core/project/run_analysis.h"
#include "core/project/sam_statistics.h"
#include "tests/gui/gui_fixtures.h"
#include "views/common/format.h"

namespace espalier::test {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

void expect_displayed_metrics(const WindowDriver& driver, const Evaluation& stored) {
  EXPECT_NEAR(std::stod(driver.get_label_text("perplexity")), stored.at(espalier::metrics::kPerplexity).value,
              0.005 * stored.at(espalier::metrics::kPerplexity).value);
  EXPECT_THAT(
      driver.get_label_text("perplexity_detail"),
      HasSubstr(views::format_perplexity(stored.at(espalier::metrics::kPerplexity).reference.value()).toStdString()));
  EXPECT_NEAR(std::stod(driver.get_label_text("kl")), stored.at(espalier::metrics::kKl).value,
              0.005 * stored.at(espalier::metrics::kKl).value);
  EXPECT_NEAR(std::stod(driver.get_label_text("top1_agreement")),
              100 * stored.at(espalier::metrics::kTop1Agreement).value, 0.051);
  EXPECT_THAT(driver.find_child<QComboBox>("evaluations").currentText().toStdString(), StartsWith(stored.data_name));
}

using MainWindowTest = GuiTest;

TEST_F(MainWindowTest, OpensCompressesAndExportsModel) {
  EXPECT_FALSE(driver.is_action_enabled("run"));
  prepare_run();
  driver.select_item("method", "SparseGPT");
  driver.set_text("sparsity", "2:4");
  const RunRecord stored = run_recipe();

  EXPECT_EQ(stored.state, RunState::done);
  EXPECT_EQ(stored.recipe.sparsity, parse_sparsity("2:4"));
  EXPECT_EQ(stored.recipe.calibration.sample_count, 16);
  EXPECT_TRUE(driver.workspace.get_project_path().startsWith(gui::get_documents_directory()));
  EXPECT_THAT(driver.get_label_text("project_path"), HasSubstr(get_project().get_path().string()));
  EXPECT_EQ(driver.get_label_text("device_name"), stored.device);
  EXPECT_THAT(get_selected_run_text(), StartsWith("SparseGPT 2:4\nDone"));
  EXPECT_EQ(driver.get_label_text("run_sparsity"), "50.0%");
  expect_displayed_metrics(driver, stored.evaluations.at(0));

  EXPECT_EQ(get_visible_tabs("views"), QStringList({"Overview", "Layer", "Curves", "Compare"}));

  driver.press_keys(QKeySequence("Ctrl+E"));
  driver.set_text("export_folder", path_to_qstring(scratch / "exported"));
  driver.click_dialog_button("Export");
  driver.wait_until_idle();
  EXPECT_THAT(driver.get_label_text("activity"), StartsWith("Exported"));
  const Checkpoint exported(scratch / "exported");
  const auto weights = exported.get_raw_tensors().at(stored.layers.back().name + ".weight").as_span<float>();
  EXPECT_EQ(std::ranges::count(weights, 0.0F), std::ssize(weights) / 2);
}

TEST_F(MainWindowTest, StopsAndResumesRun) {
  prepare_run({.block_count = 60});
  const auto stop_early = QObject::connect(&driver.workspace.get_selection(), &views::Selection::layer_changed, [&] {
    if (driver.workspace.get_selection().get_layer()) driver.click("stop");
  });
  const RunRecord stopped = run_recipe();
  QObject::disconnect(stop_early);

  ASSERT_EQ(stopped.state, RunState::partial);
  EXPECT_EQ(driver.get_label_text("activity"), "Stopped.");
  EXPECT_EQ(QApplication::activeModalWidget(), nullptr);
  EXPECT_THAT(get_selected_run_text(),
              HasSubstr(fmt::format("Unfinished, {} of 60", stopped.get_finished_block_count())));
  EXPECT_FALSE(driver.is_action_enabled("export"));

  driver.click("resume");
  driver.wait_until_idle();
  ASSERT_EQ(get_project().list_runs().size(), 1);
  const RunRecord finished = get_project().read_run(stopped.id);
  EXPECT_EQ(finished.get_finished_block_count(), 60);
  wait_for_table("layers", finished.layers.size());
  expect_displayed_metrics(driver, finished.evaluations.at(0));
  EXPECT_FALSE(driver.is_action_enabled("resume"));
}

TEST_F(MainWindowTest, ReopensProjectWithoutModelAndReruns) {
  prepare_run();
  driver.select_item("method", "GPTQ");
  driver.select_item("bits", "3");
  const RunRecord stored = run_recipe();
  std::filesystem::rename(scratch / "model", scratch / "moved");

  WindowDriver second_driver;
  second_driver.find_child<QMenu>("recent_projects").actions().at(0)->trigger();
  wait_until("the project", [&] { return second_driver.workspace.get_selection().get_run(); });
  EXPECT_EQ(second_driver.get_label_text("perplexity"), driver.get_label_text("perplexity"));
  EXPECT_EQ(second_driver.get_label_text("model_name"), stored.model.name);
  EXPECT_EQ(second_driver.workspace.get_recipe_draft().value(), stored.recipe);

  std::filesystem::rename(scratch / "moved", scratch / "model");
  second_driver.click("run");
  second_driver.wait_until_idle();
  ASSERT_EQ(get_project().list_runs().size(), 2);
  EXPECT_EQ(get_project().list_runs().back().layers, stored.layers);
}

TEST_F(MainWindowTest, EvaluatesRunOnAdditionalText) {
  prepare_run();
  run_recipe();
  driver.click("evaluate");
  driver.click_dialog_button("Evaluate");
  wait_until("the evaluation", [&] { return driver.find_child<QComboBox>("evaluations").count() == 2; });

  const std::vector<Evaluation> stored = get_project().read_run(std::nullopt).evaluations;
  expect_displayed_metrics(driver, stored.at(1));
  EXPECT_THAT(driver.get_label_text("caveat"), HasSubstr("not comparable"));
  driver.select_item("evaluations", views::to_qstring(stored.at(0).data_name));
  expect_displayed_metrics(driver, stored.at(0));
  EXPECT_EQ(driver.get_label_text("caveat"), "");
}

TEST_F(MainWindowTest, CreatesProjectAndRejectsInvalidFile) {
  driver.press_keys(QKeySequence("Ctrl+N"));
  driver.select_file(path_to_qstring(scratch / "study"));
  wait_until("the project", [&] { return !driver.workspace.get_project_path().isEmpty(); });
  prepare_run();
  const RunRecord stored = run_recipe();
  EXPECT_EQ(Project::open(scratch / "study.h5").read_run(std::nullopt), stored);

  driver.press_keys(QKeySequence("Ctrl+O"));
  driver.select_file(path_to_qstring(scratch.write("notes.h5", "not a project")));
  EXPECT_THAT(dynamic_cast<QMessageBox&>(driver.wait_for_dialog()).text().toStdString(), HasSubstr("notes.h5"));
  driver.click_dialog_button("OK");
  EXPECT_EQ(*driver.workspace.get_selection().get_run(), stored);
}

TEST_F(MainWindowTest, ShowsInputErrorAsPlainText) {
  prepare_run();
  driver.set_text("calibration_source", path_to_qstring(scratch / "<b>missing.txt"));
  driver.click("run");

  const auto& message = dynamic_cast<QMessageBox&>(driver.wait_for_dialog());
  EXPECT_THAT(message.text().toStdString(), HasSubstr("<b>missing.txt"));
  EXPECT_EQ(message.textFormat(), Qt::PlainText);
  driver.click_dialog_button("OK");
  EXPECT_TRUE(driver.workspace.get_project_path().isEmpty());
  EXPECT_TRUE(driver.is_action_enabled("run"));
}

using RecoveryTest = GuiTest;

TEST_F(RecoveryTest, GpuErrorPausesQueue) {
  prepare_run();
  const auto latch = std::make_shared<std::latch>(1);
  const auto failing_job = [latch](const Job&) -> QString {
    latch->wait();
    throw std::runtime_error("CUDA error: an illegal memory access was encountered");
  };
  driver.workspace.get_job_runner().submit("Run", failing_job, [](const QString& outcome) { return outcome; });
  driver.click("run");
  latch->count_down();

  EXPECT_THAT(dynamic_cast<QMessageBox&>(driver.wait_for_dialog()).text().toStdString(),
              HasSubstr("illegal memory access"));
  driver.click_dialog_button("Not now");
  QTest::qWait(100);
  EXPECT_EQ(driver.workspace.get_job_runner().get_queue().size(), 1);
  EXPECT_THAT(driver.get_label_text("activity"), HasSubstr("Paused"));
  EXPECT_TRUE(driver.workspace.get_project_path().isEmpty());

  driver.click("stop");
  driver.wait_until_idle();
  EXPECT_EQ(run_recipe().state, RunState::done);
}

TEST_F(RecoveryTest, SavesProjectCopyAndArchive) {
  prepare_run();
  const RunRecord stored = run_recipe("Wanda", "50%");
  driver.set_text("sparsity", "70%");
  const Recipe draft = get_recipe();
  driver.find_child<QAction>("save_project_as").trigger();
  driver.select_file(path_to_qstring(scratch / "copy.h5"));
  wait_until("the copy", [&] { return driver.workspace.get_project_path() == path_to_qstring(scratch / "copy.h5"); });
  EXPECT_TRUE(get_project().read_run({}) == stored);
  EXPECT_EQ(get_recipe(), draft);

  QCoreApplication::sendPostedEvents(nullptr, QEvent::DeferredDelete);
  driver.find_child<QAction>("archive").trigger();
  driver.click_dialog_button("Archive");
  const std::string archive = wait_and_read_file(scratch / "copy.zip");
  EXPECT_TRUE(archive.contains("copy.runs/" + stored.id + "/block-001.h5"));
  EXPECT_FALSE(archive.contains(scratch.path().string()));
}

TEST_F(RecoveryTest, RandomInterruptionsPreserveRuns) {
  prepare_run();
  const RunRecord first = run_recipe("SparseGPT", "50%");
  const QString path = driver.workspace.get_project_path();
  std::mt19937 generator(3);
  for (int session = 0; session < 10; ++session) {
    WindowDriver session_driver;
    session_driver.workspace.open_project(path);
    wait_until("the project", [&] { return session_driver.is_action_enabled("run"); });
    for (int step = 0; step < 12; ++step) {
      constexpr std::array kActions{"run",       "run",    "stop",       "resume",
                                    "duplicate", "reload", "show_layer", "show_compare"};
      session_driver.find_child<QAction>(kActions.at(generator() % kActions.size())).trigger();
      const std::vector<RunRecord>& listed = session_driver.workspace.get_run_list().get_runs();
      const std::string id = listed[generator() % listed.size()].id;
      session_driver.workspace.select_run(id);
      if (id != first.id && generator() % 4 == 0) {
        try {
          get_project().remove_run(id);
        } catch (const InputError& error) {
          EXPECT_THAT(error.what(), testing::AnyOf(HasSubstr("still being written"), HasSubstr("has no run")));
        }
      }
      QTest::qWait(static_cast<int>(generator() % 25));
    }
  }
  for (const RunRecord& stored : get_project().list_runs()) {
    const RunRecord completed =
        is_resumable(stored) ? tasks::resume_run(get_project().get_path(), stored.id, "cpu", {}) : stored;
    EXPECT_TRUE(completed.layers == first.layers) << completed.id;
  }
}

namespace fs = std::filesystem;

class ReleasedProjectsTest : public GuiTest {
 protected:
  void expect_run_loads(const RunRecord& run) {
    ASSERT_NE(run.state, RunState::failed) << run.failure_reason;
    for (const LayerRecord& layer : run.layers) EXPECT_FALSE(get_project().read_layer_tensors(run.id, layer).empty());
    for (const Evaluation& evaluation : run.evaluations) {
      if (evaluation.kind == EvaluationKind::text) {
        EXPECT_FALSE(load_evaluation_detail(get_project(), run.id, evaluation).value().tokens.empty());
        continue;
      }
      EXPECT_EQ(load_gallery(get_project(), run.id, evaluation).size(), evaluation.sample_count);
      EXPECT_FALSE(load_quantizer_statistics(get_project(), run.id).attentions.empty());
    }

    driver.workspace.select_run(run.id);
    for (const QString& tab : get_visible_tabs("views")) click_tab("views", tab);
    click_tab("views", "Layer");
    wait_until("the layer", [&] { return driver.workspace.get_selection().get_stored_data() != nullptr; });
    EXPECT_EQ(driver.window.findChild<QMessageBox*>(), nullptr);
  }
};

TEST_F(ReleasedProjectsTest, LoadInEveryView) {
  fs::copy(ESPALIER_RELEASED_PROJECTS, scratch / "fixtures", fs::copy_options::recursive);
  int project_count = 0;
  for (const fs::path& file : fs::recursive_directory_iterator(scratch / "fixtures")) {
    if (file.filename() != "study.h5") continue;
    driver.workspace.open_project(path_to_qstring(file));
    wait_until("the project", [&] { return driver.workspace.get_project_path() == path_to_qstring(file); });
    for (const RunRecord& run : get_project().list_runs()) expect_run_loads(run);
    ++project_count;
  }
  EXPECT_GE(project_count, 2);
}

}  // namespace

}  // namespace espalier::test
