#include <fmt/core.h>

#include <QApplication>
#include <QComboBox>
#include <QLabel>
#include <QMouseEvent>
#include <QSlider>
#include <QTabWidget>
#include <QTimer>
#include <QWheelEvent>
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <fstream>

#include "app/gui/common/settings.h"
#include "app/gui/main_window.h"
#include "app/gui/workspace/workspace.h"
#include "core/common/job.h"
#include "tests/benchmarks/large_run.h"
#include "tests/support/fixtures.h"
#include "views/layer/heatmap_display.h"

namespace espalier::test {
namespace {

constexpr double kFrameSeconds = 1.0 / 60;
constexpr int kFramesPerDrag = 6;

/// Resident memory of this process. `field` is VmRSS (current) or VmHWM (peak).
double get_resident_megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != field + ':';) continue;
  double kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024 / 1e6;
}

double get_thread_cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

struct FrameTimes {
  std::vector<double> seconds;
  std::vector<double> cpu_seconds;  ///< UI thread CPU time, which is independent of system load.
};

std::string format_percentiles(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  return fmt::format("{:5.1f} {:5.1f} {:5.1f}", 1e3 * seconds[seconds.size() / 2],
                     1e3 * seconds[seconds.size() * 95 / 100], 1e3 * seconds.back());
}

/// Drives the main window through widget events.
class LayerBenchmark {
 public:
  LayerBenchmark(const QString& project, const QSize& size) {
    wake_timer_.start(1);
    window_.resize(size);
    window_.show();
    workspace_.open_project(project);
    wait_until([this] { return get_selection().get_layer() != nullptr; });
    emit workspace_.layer_view_requested();
  }

  void measure_heatmaps() {
    fmt::print("{:26}{:>8}   {:>17}   {:>17}   {:>17}\n", "milliseconds", "to open", "per frame", "frame CPU time",
               "until rendered");
    fmt::print("{0:34}   {1}   {1}   {1}\n", "", "  50%   95%   max");
    for (int layer = 0; layer < std::ssize(get_selection().get_run()->layers); ++layer) {
      get_selection().set_layer(layer);
      wait_until_rendered();
      // Pairs each heatmap kind with the next, so that each is shown twice.
      for (int kind = 0; kind < std::ssize(heatmaps::kHeatmapKinds); ++kind) {
        const Stopwatch open_stopwatch;
        select_item("left_kind", kind);
        select_item("right_kind", (kind + 1) % static_cast<int>(heatmaps::kHeatmapKinds.size()));
        wait_until_rendered();
        fmt::print("{:10}{:16}{:8.0f}   ", get_selection().get_layer()->name,
                   views::get_heatmap_style(heatmaps::kHeatmapKinds[kind]).title,
                   1e3 * open_stopwatch.get_elapsed_seconds());
        measure_zoom_and_pan();
      }
    }
  }

  void measure_what_if() {
    find_widget<QTabWidget>("inspector").setCurrentIndex(1);
    auto& slider = find_widget<QSlider>("what_if_sparsity");
    fmt::print("{:40}{:>10}   {}   {}\n", "", "prepare, s", "preview, ms: 50% 95% max", "release, ms");
    for (int index = 0; get_selection().get_run()->layers.at(index).block_index == 0; ++index) {
      get_selection().set_layer(index);
      const Stopwatch prepare_stopwatch;
      wait_until([this] { return find_widget<QLabel>("what_if_status").text().startsWith("Drag"); });
      const double prepare_seconds = prepare_stopwatch.get_elapsed_seconds();

      slider.setSliderDown(true);
      std::vector<double> preview_seconds;
      for (int percent = 11; percent < 90; percent += 4) {
        const views::Selection::LayerDataPtr previous_data = get_selection().get_data();
        const Stopwatch preview_stopwatch;
        slider.setValue(percent);
        wait_until([&] { return get_selection().get_data() != previous_data; });
        wait_until_rendered();
        preview_seconds.push_back(preview_stopwatch.get_elapsed_seconds());
      }
      const Stopwatch solve_stopwatch;
      slider.setSliderDown(false);
      wait_until([this] { return get_selection().get_preview_label() == "what if"; });
      wait_until_rendered();
      fmt::print("{:40}{:10.2f}   {:>24}   {:11.0f}\n", get_selection().get_layer()->name, prepare_seconds,
                 format_percentiles(preview_seconds), 1e3 * solve_stopwatch.get_elapsed_seconds());
    }
  }

 private:
  template <typename Widget>
  Widget& find_widget(const char* name) const {
    return *window_.findChild<Widget*>(name);
  }

  QWidget* get_heatmap() const { return find_widget<views::HeatmapDisplay>("left_map").currentWidget(); }
  views::Selection& get_selection() { return workspace_.get_selection(); }

  template <typename Condition>
  static void wait_until(Condition condition) {
    while (!condition()) QApplication::processEvents(QEventLoop::WaitForMoreEvents);
  }

  void wait_until_rendered() const {
    const auto& left = find_widget<views::HeatmapDisplay>("left_map");
    const auto& right = find_widget<views::HeatmapDisplay>("right_map");
    wait_until([&] { return left.is_up_to_date() && right.is_up_to_date(); });
    process_paint_events();
  }

  /// Two passes: a queued replot queues a paint event.
  static void process_paint_events() {
    QApplication::processEvents();
    QApplication::processEvents();
  }

  void select_item(const char* combo_box_name, int index) const {
    find_widget<QComboBox>(combo_box_name).setCurrentIndex(index);
    emit find_widget<QComboBox>(combo_box_name).activated(index);
  }

  /// Measures the latency from `event` to the end of painting.
  void measure_frame(QEvent&& event, FrameTimes& frames) const {
    const double cpu_before = get_thread_cpu_seconds();
    const Stopwatch frame;
    QApplication::sendEvent(get_heatmap(), &event);
    process_paint_events();
    frames.seconds.push_back(frame.get_elapsed_seconds());
    frames.cpu_seconds.push_back(get_thread_cpu_seconds() - cpu_before);
  }

  /// Zooms in one wheel step at a time until cell values are shown, and pans at each zoom level.
  void measure_zoom_and_pan() {
    const QPointF center = find_widget<views::HeatmapDisplay>("left_map").get_heatmap_rect().center();
    const auto make_mouse_event = [&](QEvent::Type type, int step) {
      const QPointF position = center + step * QPointF(13, 7);
      return QMouseEvent(type, position, position, type == QEvent::MouseMove ? Qt::NoButton : Qt::LeftButton,
                         Qt::LeftButton, {});
    };
    FrameTimes frames;
    std::vector<double> render_seconds;
    for (QSizeF last_size;
         std::exchange(last_size, get_selection().get_region().size()) != get_selection().get_region().size();) {
      Stopwatch since_input;
      measure_frame(
          QWheelEvent(center, center, {}, {0, QWheelEvent::DefaultDeltasPerStep}, {}, {}, Qt::NoScrollPhase, false),
          frames);
      QMouseEvent press = make_mouse_event(QEvent::MouseButtonPress, 0);
      QApplication::sendEvent(get_heatmap(), &press);
      for (int step = 1; step <= kFramesPerDrag; ++step) {
        wait_until([&] { return since_input.get_elapsed_seconds() >= kFrameSeconds; });
        since_input = {};
        measure_frame(make_mouse_event(QEvent::MouseMove, step), frames);
      }
      QMouseEvent release = make_mouse_event(QEvent::MouseButtonRelease, kFramesPerDrag);
      QApplication::sendEvent(get_heatmap(), &release);
      wait_until_rendered();
      render_seconds.push_back(since_input.get_elapsed_seconds());
    }
    fmt::print("{}   {}   {}\n", format_percentiles(frames.seconds), format_percentiles(frames.cpu_seconds),
               format_percentiles(render_seconds));
    get_selection().set_region(get_selection().get_layer_bounds());
  }

  QTimer wake_timer_;  ///< Wakes `wait_until` for time-based conditions.
  gui::Workspace workspace_;
  gui::MainWindow window_{workspace_};
};

}  // namespace
}  // namespace espalier::test

/// layer-bench WIDTH HEIGHT             pans and zooms every kind of heatmap of a 28672 x 8192 layer
/// layer-bench WIDTH HEIGHT PROJECT.h5  drags What if's slider for each layer of the newest run's first block
int main(int argc, char** argv) try {
  using namespace espalier;
  const test::ScratchDirectory scratch;
  qputenv("XDG_CONFIG_HOME", scratch.path().c_str());
  const QApplication application(argc, argv);
  gui::configure_application();
  const QStringList arguments = QApplication::arguments();
  const QSize size(arguments.value(1, "1366").toInt(), arguments.value(2, "768").toInt());
  if (arguments.size() > 3) {
    test::LayerBenchmark(arguments[3], size).measure_what_if();
    return 0;
  }

  test::write_large_run(scratch / "large.h5");
  // Resets VmHWM.
  std::ofstream("/proc/self/clear_refs") << 5;
  const double baseline_megabytes = test::get_resident_megabytes("VmRSS");
  test::LayerBenchmark(QString::fromStdString(scratch / "large.h5"), size).measure_heatmaps();
  fmt::print("peak memory, including the main window: {:.0f} MB more\n",
             test::get_resident_megabytes("VmHWM") - baseline_megabytes);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
