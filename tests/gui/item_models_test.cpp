#include <gtest/gtest.h>

#include <QAbstractItemModelTester>
#include <QStringList>
#include <latch>

#include "app/gui/workspace/job_runner.h"
#include "app/gui/workspace/run_list.h"
#include "tests/gui/window_driver.h"
#include "views/common/table.h"
#include "views/overview/overview.h"

namespace espalier::test {
namespace {

using views::TableModel;
constexpr int kRelativeErrorColumn = 2;
constexpr int kDamping = 7;
constexpr auto kFatal = QAbstractItemModelTester::FailureReportingMode::Fatal;

RunRecord make_run(const std::string& id, const std::vector<double>& relative_errors) {
  RunRecord run{.id = id, .recipe = apply_default_compression({}), .block_count = 4};
  for (const double error : relative_errors) {
    const int block = run.get_finished_block_count();
    run.layers.push_back({.name = "layer" + std::to_string(block),
                          .block_index = block,
                          .row_count = 40,
                          .column_count = 80,
                          .relative_error = error,
                          .damping = run.recipe.damping});
  }
  return run;
}

TEST(LayerTable, UpdatesRowsAndShowsRaisedDamping) {
  TableModel model;
  const QAbstractItemModelTester tester(&model, kFatal);
  RunRecord run = make_run("a", {0.1});
  model.set_table(views::make_layer_table(run));
  const QPersistentModelIndex first = model.index(0, kRelativeErrorColumn);
  EXPECT_EQ(first.data(TableModel::kBarRole), 1.0);

  run = make_run("a", {0.1, 0.4});
  run.layers[1].damping = 0.1;
  model.set_table(views::make_layer_table(run));
  EXPECT_EQ(first.data(TableModel::kBarRole), 0.25);
  EXPECT_EQ(model.index(0, kDamping).data(), "0.01");
  EXPECT_EQ(model.index(1, kDamping).data(), "raised to 0.1");

  model.set_table(views::make_layer_table({}));
  EXPECT_EQ(model.rowCount(), 0);
}

TEST(TableView, SortsByValueAndReportsSourceRows) {
  views::TableView table("layers", "Layers");
  const QAbstractItemModelTester tester(table.model(), kFatal);
  std::vector<int> selected_rows;
  QObject::connect(&table, &views::TableView::row_selected, [&](int row) { selected_rows.push_back(row); });
  table.show_table(views::make_layer_table(make_run("a", {9e-5, 0.2, 0.03})));
  table.sortByColumn(kRelativeErrorColumn, Qt::DescendingOrder);
  table.highlight_row(0);
  EXPECT_EQ(table.currentIndex().row(), 2);

  table.selectRow(0);
  table.set_filter("layer2");
  EXPECT_EQ(selected_rows, std::vector{1});
}

TEST(Selection, PersistsAcrossRunsAndClampsRegion) {
  views::Selection selection;
  selection.set_run(make_run("a", {0.1, 0.2}));
  selection.set_layer(1);
  selection.set_region({75, -3, 10, 100});
  EXPECT_EQ(selection.get_region(), QRectF(70, 0, 10, 40));

  selection.set_run(make_run("b", {0.3, 0.4}));
  EXPECT_EQ(selection.get_layer()->relative_error, 0.4);
  EXPECT_EQ(selection.get_region(), QRectF(70, 0, 10, 40));

  selection.set_run(make_run("c", {0.5}));
  EXPECT_EQ(selection.get_layer_index(), 0);
  EXPECT_EQ(selection.get_region(), selection.get_layer_bounds());
}

TEST(RunListModel, FormatsRunStates) {
  gui::RunListModel model;
  const QAbstractItemModelTester tester(&model, kFatal);
  const auto get_status = [&] { return model.index(1).data().toString().section('\n', 1).toStdString(); };
  model.set_runs({make_run("a", {})});
  RunRecord run = make_run("b", {0.1});
  model.upsert_run(run);
  EXPECT_EQ(get_status(), "Unfinished, 1 of 4 blocks");
  model.set_running_id("b");
  EXPECT_EQ(get_status(), "Running, 1 of 4 blocks");

  model.set_running_id({});
  run.state = RunState::failed;
  run.failure_reason = "<img src=x>";
  model.upsert_run(run);
  EXPECT_EQ(model.rowCount(), 2);
  EXPECT_EQ(get_status(), "Failed");
  EXPECT_FALSE(model.index(1).data(Qt::ToolTipRole).toString().contains("<img"));
}

TEST(WorkQueue, NewRequestSupersedesSameTag) {
  std::latch started(1);
  std::latch released(1);
  QStringList executed;
  QStringList delivered;
  gui::WorkQueue queue;
  const auto post = [&](const QString& tag, const QString& name) {
    const auto work = [&, name] {
      if (name == "running") started.count_down();
      released.wait();
      executed.append(name);
      return name;
    };
    queue.post(tag, work, [&](const QString& result) { delivered.append(result); }, {});
  };
  post("tile", "running");
  started.wait();
  post("tile", "waiting");
  post("project", "other");
  post("tile", "newest");
  released.count_down();

  wait_until("the newest request", [&] { return delivered.contains("newest"); });
  EXPECT_EQ(executed, QStringList({"running", "other", "newest"}));
  EXPECT_EQ(delivered, QStringList({"other", "newest"}));
}

}  // namespace
}  // namespace espalier::test
