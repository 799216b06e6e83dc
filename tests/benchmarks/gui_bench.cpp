// Measures UI thread stalls during a run, and the time to open a project of 50 runs.
// usage: gui-bench [MODEL]     The default is the sample run's model. Without a display: -platform offscreen

#include <fmt/format.h>

#include <QAction>
#include <QApplication>
#include <QElapsedTimer>
#include <QTableView>
#include <QTemporaryDir>
#include <QTimer>
#include <algorithm>
#include <ctime>
#include <functional>

#include "app/gui/common/settings.h"
#include "app/gui/main_window.h"
#include "app/gui/workspace/operations.h"
#include "app/gui/workspace/workspace.h"
#include "app/tasks/tasks.h"
#include "tests/support/tiny_model.h"

namespace {

using namespace espalier;

constexpr int kRunCount = 50;

struct Session {
  Session() {
    QObject::connect(&workspace, &gui::Workspace::failed, [](const QString& summary, const QString& cause) {
      qFatal("%s %s", qUtf8Printable(summary), qUtf8Printable(cause));
    });
    window.resize(1366, 768);
    window.show();
    QApplication::processEvents();
  }

  gui::Workspace workspace;
  gui::MainWindow window{workspace};
};

double get_thread_cpu_milliseconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return 1e3 * static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_nsec);
}

struct Stall {
  double wall_milliseconds = 0;
  double cpu_milliseconds = 0;  ///< UI thread CPU time, which is independent of system load.
};

/// Runs the event loop until `is_done`. Returns the longest gap between the ticks of a 1 ms timer, in milliseconds.
Stall measure_stall_until(const std::function<bool()>& is_done) {
  Stall longest;
  QEventLoop loop;
  QElapsedTimer clock;
  clock.start();
  double cpu_time = get_thread_cpu_milliseconds();
  QTimer timer;
  QObject::connect(&timer, &QTimer::timeout, [&] {
    const double previous_cpu_time = std::exchange(cpu_time, get_thread_cpu_milliseconds());
    longest = {std::max(longest.wall_milliseconds, static_cast<double>(clock.restart())),
               std::max(longest.cpu_milliseconds, cpu_time - previous_cpu_time)};
    if (is_done()) loop.quit();
  });
  timer.start(1);
  loop.exec();
  return longest;
}

void measure_runs(const QString& model, const QTemporaryDir& directory) {
  Session session;
  gui::Workspace& workspace = session.workspace;
  const auto is_idle = [&] { return !workspace.get_job_runner().is_busy() && !workspace.get_project_path().isEmpty(); };
  workspace.create_project(directory.filePath("runs.h5"));
  gui::start_model_load(workspace, model);
  measure_stall_until(is_idle);

  Recipe recipe = apply_default_compression(
      {.method = Method::sparsegpt, .calibration = {.sample_count = 8, .sequence_length = 128}});
  recipe.evaluation.sample_count = 4;
  for (const char* view : {"overview", "layer", "curves", "compare"}) {
    recipe.sparsity->fraction += 0.05;
    workspace.get_recipe_draft().push_edit(recipe, {});
    session.window.findChild<QAction*>(QString("show_") + view)->trigger();
    QApplication::processEvents();
    gui::start_run(workspace);
    const Stall stall = measure_stall_until(is_idle);
    fmt::print("a run with {:9} visible: longest stall {:3.0f} ms ({:3.0f} ms of CPU time)\n", view,
               stall.wall_milliseconds, stall.cpu_milliseconds);
  }
}

void measure_project_open(const QTemporaryDir& directory) {
  // As many layers as SmolLM2. Opening reads no weights, so their size does not matter.
  const auto model = test::save_random_model(directory.filePath("model").toStdString(), {.block_count = 30});
  const std::string project_path = directory.filePath("many.h5").toStdString();
  const Recipe recipe = apply_default_compression(
      {.method = Method::magnitude, .calibration = {.sample_count = 2}, .evaluation = {.sample_count = 2}});
  const RunRecord run = tasks::compress_model(model, recipe, project_path, {}, {});
  for (int copy = 1; copy < kRunCount; ++copy) Project::open(project_path).duplicate_run(run.id);

  Session session;
  const QAbstractItemModel& layers = *session.window.findChild<QTableView*>("layers")->model();
  QElapsedTimer clock;
  clock.start();
  session.workspace.open_project(QString::fromStdString(project_path));
  measure_stall_until([&] { return layers.rowCount() > 0; });
  session.window.repaint();
  fmt::print("a project of {} runs of {} layers: open and drawn in {} ms\n",
             session.workspace.get_run_list().rowCount(), layers.rowCount(), clock.elapsed());
}

}  // namespace

int main(int argc, char** argv) {
  const QTemporaryDir directory;
  qputenv("XDG_CONFIG_HOME", directory.path().toUtf8());
  const QApplication application(argc, argv);
  gui::configure_application();
  measure_runs(QApplication::arguments().value(1, gui::kSampleModel), directory);
  measure_project_open(directory);
}
