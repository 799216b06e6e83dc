#include <QApplication>
#include <QListWidget>
#include <QTest>
#include <fstream>
#include <latch>

#include "app/slurm/slurm_sweep.h"
#include "tests/gui/gui_fixtures.h"

namespace espalier::test {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

void start_blocking_job(gui::Workspace& workspace) {
  const auto block_until_stopped = [](const Job& job) -> int {
    std::latch stopped(1);
    const std::stop_callback on_stop(job.stop_token, [&] { stopped.count_down(); });
    stopped.wait();
    throw Cancelled();
  };
  workspace.get_job_runner().submit("Waiting", block_until_stopped, [](int) { return QString(); });
}

using RunListTest = GuiTest;

TEST_F(RunListTest, RenamesDuplicatesAndDeletesRun) {
  prepare_run();
  const RunRecord stored = run_recipe("Magnitude", "50%");
  driver.press_keys(Qt::Key_F2);
  driver.set_text("name", "<i>첫</i> & best");
  driver.set_text("notes", "Keep this one.");
  driver.click_dialog_button("Save");
  wait_until("the name", [&] { return get_selected_run_text().starts_with("<i>첫</i> & best\n"); });
  EXPECT_EQ(get_project().read_run(stored.id).name, driver.get_label_text("run_title"));
  EXPECT_EQ(get_project().read_run(stored.id).notes, "Keep this one.");
  EXPECT_EQ(driver.get_label_text("run_notes"), "Keep this one.");

  driver.press_keys(QKeySequence("Ctrl+D"));
  driver.wait_until_idle();
  const RunRecord copy = get_project().list_runs().at(1);
  EXPECT_EQ(copy.layers, stored.layers);
  EXPECT_EQ(driver.workspace.get_selection().get_run()->id, copy.id);

  select_in_run_list(0);
  driver.press_keys(Qt::Key_Delete);
  driver.click_dialog_button("Keep it");
  driver.press_keys(Qt::Key_Delete);
  EXPECT_EQ(get_project().list_runs().size(), 2);
  driver.click_dialog_button("Delete");
  wait_until("the deletion", [&] { return driver.workspace.get_run_list().rowCount() == 1; });
  EXPECT_EQ(get_project().list_runs(), std::vector{copy});
  EXPECT_EQ(driver.workspace.get_selection().get_run()->id, copy.id);

  get_project().remove_run(copy.id);
  driver.press_keys(Qt::Key_F5);
  wait_until("the reload", [&] { return driver.workspace.get_run_list().rowCount() == 0; });
  EXPECT_EQ(get_visible_tabs("views"), QStringList{"Start"});
}

TEST_F(RunListTest, QueuesRunsAndCancelsPendingJob) {
  prepare_run();
  start_blocking_job(driver.workspace);
  driver.select_item("method", "Wanda");
  for (const char* sparsity : {"30%", "40%", "60%"}) {
    driver.set_text("sparsity", sparsity);
    driver.click("run");
  }
  auto& queue = driver.find_child<QListWidget>("queue");
  ASSERT_EQ(queue.count(), 4);
  EXPECT_EQ(queue.item(2)->text(), "Queued: Wanda 40%");
  for (const int row : {2, 0}) {
    QApplication::processEvents();
    QTest::mouseClick(queue.viewport(), Qt::LeftButton, {}, queue.visualItemRect(queue.item(row)).center());
    driver.click("cancel_job");
  }
  driver.wait_until_idle();

  const std::vector<RunRecord> stored = get_project().list_runs();
  ASSERT_EQ(stored.size(), 2);
  EXPECT_EQ(get_run_title(stored[0]) + ", " + get_run_title(stored[1]), "Wanda 30%, Wanda 60%");
  EXPECT_THAT(get_selected_run_text(), StartsWith("Wanda 60%\nDone"));
  EXPECT_FALSE(queue.isVisible());
}

TEST_F(RunListTest, NewRunPreservesUserSelection) {
  prepare_run();
  const RunRecord first = run_recipe("Wanda", "30%");
  run_recipe("Wanda", "40%");
  start_blocking_job(driver.workspace);
  driver.click("run");
  select_in_run_list(0);
  driver.workspace.get_job_runner().cancel_job(0);
  driver.wait_until_idle();
  EXPECT_EQ(driver.workspace.get_run_list().rowCount(), 3);
  EXPECT_EQ(driver.workspace.get_selection().get_run()->id, first.id);
}

TEST_F(RunListTest, ConfirmsCloseDuringJob) {
  start_blocking_job(driver.workspace);
  start_blocking_job(driver.workspace);
  driver.window.close();
  driver.click_dialog_button("Keep working");
  EXPECT_TRUE(driver.window.isVisible());
  EXPECT_TRUE(driver.workspace.get_job_runner().is_busy());

  driver.window.close();
  driver.click_dialog_button("Stop and close");
  driver.wait_until_idle();
  EXPECT_FALSE(driver.window.isVisible());
}

TEST_F(RunListTest, SampleLinkStartsRun) {
  const std::filesystem::path repository =
      qgetenv("HF_HOME").toStdString() + "/hub/models--HuggingFaceTB--SmolLM2-135M";
  const std::string commit(40, 'a');
  save_random_model(repository / "snapshots" / commit, {.context_length = 256});
  std::filesystem::create_directories(repository / "refs");
  std::ofstream(repository / "refs/main") << commit;

  driver.click("sample_run_link");
  driver.wait_until_idle();
  EXPECT_THAT(get_selected_run_text(), StartsWith("SparseGPT 50%\nDone, perplexity"));
  EXPECT_THAT(driver.get_label_text("caveat"), HasSubstr("sample text"));
}

class ClusterSweepTest : public GuiTest {
 protected:
  void SetUp() override {
    if (!qEnvironmentVariableIsSet("ESPALIER_TEST_CLUSTER")) GTEST_SKIP() << "tests/reference/test_slurm.py runs this";
  }

  void submit_sweep(const QString& sbatch_options) {
    prepare_run();
    driver.click("sweep");
    driver.set_text("sweep_sparsities", "30%, 60%");
    driver.toggle_checkbox("sweep_uses_slurm");
    driver.set_text("sweep_sbatch", sbatch_options);
    driver.click_dialog_button("Start");
    wait_until("the job array submission", [&] { return driver.workspace.get_slurm_monitor().is_active(); });
  }
};

TEST_F(ClusterSweepTest, ReopenedProjectPlotsCompletedRuns) {
  submit_sweep("--time=5");
  const QString path = driver.workspace.get_project_path();
  driver.workspace.create_project(path_to_qstring(scratch / "other.h5"));
  wait_until("another project", [&] { return driver.workspace.get_project_path() != path; });
  driver.workspace.open_project(path);
  wait_until("the sweep to finish",
             [&] { return driver.get_label_text("activity") == "The sweep finished 2 of its 2 runs."; });
  wait_until("the runs", [&] { return driver.workspace.get_run_list().get_runs().size() == 2; });
  click_tab("views", "Curves");
  EXPECT_EQ(wait_for_table("curve_points", 2).rowCount(), 2);
  EXPECT_FALSE(driver.is_action_enabled("stop"));
}

TEST_F(ClusterSweepTest, StopCancelsJobArray) {
  submit_sweep("--hold");
  const tasks::SlurmSweep sweep = tasks::SlurmSweep::list_active(get_project().get_path()).at(0);
  EXPECT_EQ(sweep.get_status().queued_count, 2);
  driver.click("stop");
  wait_until("the cancellation", [&] { return driver.get_label_text("activity") == "Cancelled the sweep on Slurm."; });
  EXPECT_EQ(sweep.get_status().queued_count, 0);
}

}  // namespace

}  // namespace espalier::test
