#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <QCoreApplication>
#include <random>

#include "app/gui/workspace/job_runner.h"
#include "core/project/run_writer.h"
#include "tests/support/fixtures.h"
#include "tests/support/tensor_builders.h"

namespace espalier::test {
namespace {

/// Qt's event queue synchronizes with locks that ThreadSanitizer cannot see. Posting an event releases this address and
/// delivery acquires it.
char qt_event_queue;

class Application : public QCoreApplication {
 public:
  using QCoreApplication::QCoreApplication;

  bool notify(QObject* receiver, QEvent* event) override {
    __tsan_acquire(&qt_event_queue);
    return QCoreApplication::notify(receiver, event);
  }
};

std::string write_run(const Project& project, const Job& job) {
  RunWriter writer(project, {.model = {"model"}, .recipe = apply_default_compression({}), .block_count = 3},
                   make_tensor<std::int32_t>(DataType::i32, {1, 1}, {5}));
  for (int block = 0; block < 3; ++block) {
    job.throw_if_stopped();
    job.on_progress({"writing"});
    writer.add_block({{{.name = "layer", .block_index = block}, {{"values", make_float_tensor({1, 2})}}}}, block);
  }
  writer.mark_done(3);
  return writer.get_record().id;
}

TEST(Threads, ConcurrentJobsReadsAndDeletesKeepProjectConsistent) {
  const ScratchDirectory directory;
  const Project project = Project::open_or_create(directory / "study.h5");
  std::mt19937 generator(1);
  int finished_count = 0;
  const auto read_all = [&] {
    std::vector<RunRecord> runs = project.list_runs();
    for (const RunRecord& run : runs) {
      for (const LayerRecord& layer : run.layers) project.read_layer_tensors(run.id, layer);
    }
    return runs;
  };
  for (int session = 0; session < 30; ++session) {
    gui::WorkQueue reader;
    gui::JobRunner jobs;
    const auto remove_oldest = [&](const std::vector<RunRecord>& runs) {
      if (runs.size() < 4) return;
      reader.post(
          {}, [&project, id = runs[0].id] { return project.remove_run(id), 0; }, [](int) {}, [](const auto&) {});
    };
    for (int step = 0; step < 40; ++step) {
      const unsigned choice = generator() % 8;
      if (choice < 3) {
        jobs.submit(
            "run", [&](const Job& job) { return write_run(project, job); },
            [&](const std::string&) { return QString::number(++finished_count); });
      }
      if (choice == 3) jobs.cancel_all();
      if (choice == 4 && jobs.is_busy()) jobs.cancel_job(static_cast<int>(generator() % jobs.get_queue().size()));
      if (choice > 4) reader.post("read", read_all, remove_oldest, [](const auto&) {});
      std::this_thread::sleep_for(std::chrono::microseconds(generator() % 5000));
      QCoreApplication::processEvents();
    }
    // Stop requests are more frequent than run completions, so every second session drains its queue before closing.
    while (session % 2 == 0 && jobs.is_busy()) QCoreApplication::processEvents(QEventLoop::WaitForMoreEvents);
  }
  EXPECT_GT(finished_count, 0);
  for (const RunRecord& run : read_all()) EXPECT_NE(run.state, RunState::failed) << run.failure_reason;
}

}  // namespace
}  // namespace espalier::test

bool QMetaObject::invokeMethodImpl(QObject* object, QtPrivate::QSlotObjectBase* slot, Qt::ConnectionType type,
                                   void* result) {
  using Invoke = bool (*)(QObject*, QtPrivate::QSlotObjectBase*, Qt::ConnectionType, void*);
  constexpr const char* kName =
      "_ZN11QMetaObject16invokeMethodImplEP7QObjectPN9QtPrivate15QSlotObjectBaseEN2Qt14ConnectionTypeEPv";
  __tsan_release(&espalier::test::qt_event_queue);
  return reinterpret_cast<Invoke>(dlsym(RTLD_NEXT, kName))(object, slot, type, result);
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const espalier::test::Application application(argc, argv);
  return RUN_ALL_TESTS();
}
