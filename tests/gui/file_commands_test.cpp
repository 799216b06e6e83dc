#include <gmock/gmock.h>

#include <QApplication>
#include <QClipboard>
#include <QComboBox>
#include <QContextMenuEvent>
#include <QDialog>
#include <QDockWidget>
#include <QImage>
#include <QLabel>
#include <QMenu>
#include <QMimeData>
#include <QRadioButton>
#include <QSettings>
#include <QSplitter>
#include <QTest>
#include <latch>

#include "app/tasks/command_line.h"
#include "app/tasks/tasks.h"
#include "core/io/checkpoint.h"
#include "tests/gui/gui_fixtures.h"
#include "tests/gui/window_driver.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"
#include "views/common/figure_export.h"
#include "views/common/format.h"
#include "views/common/table.h"
#include "views/overview/layer_grid.h"

namespace espalier::test {
namespace {

using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

void click_menu_item(QMenu& menu, const QString& label) {
  for (QAction* entry : menu.actions()) {
    if (!entry->text().startsWith(label)) continue;
    QTest::mouseClick(&menu, Qt::LeftButton, {}, menu.actionGeometry(entry).center());
    return;
  }
  FAIL() << "no menu item starts with " << label.toStdString();
}

void select_menu_item(QMenu& menu, const QString& label) {
  menu.popup({});
  click_menu_item(menu, label);
}

void drop_file(QWidget& window, const std::filesystem::path& path) {
  QMimeData data;
  data.setUrls({QUrl::fromLocalFile(path_to_qstring(path))});
  QDragEnterEvent enter_event(window.rect().center(), Qt::CopyAction, &data, Qt::LeftButton, {});
  QApplication::sendEvent(&window, &enter_event);
  ASSERT_TRUE(enter_event.isAccepted());
  QDropEvent drop_event(window.rect().center(), Qt::CopyAction, &data, Qt::LeftButton, {});
  QApplication::sendEvent(&window, &drop_event);
}

TEST(CsvExport, KeepsPrecisionAndEscapesFormulas) {
  views::TableModel model;
  model.set_table({{{"=name", {}, true}, {"value"}},
                   {{{"=1+1"}, views::make_number_cell(-0.123456789)},
                    {{" @SUM(A1)"}, views::make_percent_cell(0.5)},
                    {{"a \"b\",\nc"}, {}},
                    {{"-2+3;=4"}, {"한"}}}});
  EXPECT_EQ(views::to_csv(model).toStdString(),
            "'=name,value\r\n'=1+1,-0.123456789\r\n' @SUM(A1),0.5\r\n\"a \"\"b\"\",\nc\",\r\n\"'-2+3;=4\",한\r\n");
}

using FileCommandsTest = GuiTest;

TEST_F(FileCommandsTest, SavesVisiblePlotsAndTables) {
  prepare_run();
  const RunRecord stored = run_recipe("Magnitude", "50%");
  wait_for_table("layers", stored.layers.size());

  select_menu_item(driver.find_child<QMenu>("save_table"), "Layers");
  driver.select_file(path_to_qstring(scratch / "layers"));
  const QStringList rows = views::to_qstring(wait_and_read_file(scratch / "layers.csv")).trimmed().split("\r\n");
  ASSERT_EQ(rows.size(), 1 + std::ssize(stored.layers));
  EXPECT_EQ(rows.back().section(',', 0, 0).toStdString(), stored.layers.back().name);
  EXPECT_EQ(rows.back().section(',', 2, 2).toDouble(), stored.layers.back().relative_error);

  const auto& grid = driver.find_child<views::LayerGrid>("grid");
  select_menu_item(driver.find_child<QMenu>("save_figure"), "Relative error");
  driver.select_file(path_to_qstring(scratch / "grid"));
  const QImage image = QImage::fromData(QByteArray::fromStdString(wait_and_read_file(scratch / "grid.png")));
  EXPECT_EQ(image.size(), 2 * grid.size());
  EXPECT_EQ(image.pixelColor(2 * grid.get_layer_rect(stored.layers[3]).center().toPoint()),
            grid.get_layer_color(stored.layers[3]));

  QWidget& plot = driver.find_child("depth");
  QContextMenuEvent right_click(QContextMenuEvent::Mouse, {50, 50}, plot.mapToGlobal(QPoint(50, 50)));
  QApplication::sendEvent(&plot, &right_click);
  click_menu_item(dynamic_cast<QMenu&>(*QApplication::activePopupWidget()), "Save as");
  driver.select_file(path_to_qstring(scratch / "depth.pdf"));
  const std::string pdf = wait_and_read_file(scratch / "depth.pdf");
  EXPECT_THAT(pdf, StartsWith("%PDF"));
  EXPECT_THAT(pdf, Not(HasSubstr("/Subtype /Image")));
}

TEST_F(FileCommandsTest, ReportOmitsPathsAndNotesByDefault) {
  prepare_run();
  const RunRecord stored = run_recipe("Magnitude", "50%");
  get_project().update_metadata(stored.id, [](RunRecord& run) {
    run.name = "<script>%1";
    run.notes = "private remark";
  });
  driver.press_keys(Qt::Key_F5);
  wait_until("the name", [&] { return driver.get_label_text("run_title") == "<script>%1"; });

  driver.press_keys(QKeySequence("Ctrl+P"));
  driver.select_file(path_to_qstring(scratch / "report"));
  const std::string report = wait_and_read_file(scratch / "report.html");
  for (const std::string& expected :
       {views::format_perplexity(stored.evaluations.at(0).at(espalier::metrics::kPerplexity).value).toStdString(),
        stored.layers.back().name, std::string("<h1>&lt;script&gt;%1"), std::string("src=\"data:image/png"),
        std::string("--method magnitude")}) {
    EXPECT_TRUE(report.contains(expected)) << expected;
  }
  for (const char* forbidden : {"<script", "private remark", "시험", "href=", "http:", "https:"}) {
    EXPECT_FALSE(report.contains(forbidden)) << forbidden;
  }

  driver.press_keys(QKeySequence("Ctrl+P"));
  driver.wait_for_dialog();
  driver.select_item("fileTypeCombo", "Report with notes");
  driver.select_file(path_to_qstring(scratch / "own"));
  const std::string private_report = wait_and_read_file(scratch / "own.html");
  EXPECT_TRUE(private_report.contains("private remark"));
  EXPECT_TRUE(private_report.contains(stored.model.name));
}

TEST_F(FileCommandsTest, CopiesRecipeAsCommandLine) {
  prepare_run();
  const RunRecord stored = run_recipe("Wanda", "2:4");
  driver.set_text("sparsity", "4:8");
  driver.press_keys(QKeySequence("Ctrl+Shift+C"));
  const std::string command = QApplication::clipboard()->text().toStdString();
  EXPECT_EQ(command, tasks::make_compress_command(stored.model.name, get_project().get_path(), get_recipe()));
  EXPECT_THAT(command, HasSubstr("--sparsity 4:8"));
}

TEST_F(FileCommandsTest, DispatchesDroppedFilesByType) {
  drop_file(driver.window, save_random_model(scratch / "model"));
  driver.wait_until_idle();
  EXPECT_EQ(driver.get_label_text("model_name"), scratch / "model");

  drop_file(driver.window, scratch.write("recipe.json", R"({"method": "wanda"})"));
  wait_until("the recipe", [&] { return get_recipe().method == Method::wanda; });
  drop_file(driver.window, scratch.write("words.txt", "Some words."));
  EXPECT_EQ(get_recipe().calibration.source, scratch / "words.txt");

  drop_file(driver.window, Project::open_or_create(scratch / "study.h5").get_path());
  wait_until("the project", [&] { return driver.workspace.get_project_path().endsWith("study.h5"); });
}

TEST_F(FileCommandsTest, PersistsAndResetsWindowLayout) {
  prepare_run();
  run_recipe("Magnitude", "50%");
  EXPECT_TRUE(driver.find_child("Inspector").isVisible());
  driver.press_keys(QKeySequence("Ctrl+I"));
  EXPECT_FALSE(driver.find_child("Inspector").isVisible());
  driver.window.addDockWidget(Qt::RightDockWidgetArea, &driver.find_child<QDockWidget>("Runs"));
  driver.find_child<QSplitter>("overview_split").setSizes({0, 1});
  driver.window.close();

  WindowDriver second_driver;
  second_driver.workspace.open_project(driver.workspace.get_project_path());
  wait_until("the project", [&] { return second_driver.find_child("layers").isVisible(); });
  EXPECT_FALSE(second_driver.find_child("Inspector").isVisible());
  EXPECT_EQ(second_driver.window.dockWidgetArea(&second_driver.find_child<QDockWidget>("Runs")),
            Qt::RightDockWidgetArea);
  EXPECT_EQ(second_driver.find_child<QSplitter>("overview_split").sizes().front(), 0);

  second_driver.find_child<QAction>("reset_layout").trigger();
  EXPECT_TRUE(second_driver.find_child("Inspector").isVisible());
  EXPECT_EQ(second_driver.window.dockWidgetArea(&second_driver.find_child<QDockWidget>("Runs")),
            Qt::LeftDockWidgetArea);
  EXPECT_GT(second_driver.find_child<QSplitter>("overview_split").sizes().front(), 0);
}

namespace fs = std::filesystem;

class ExportDialogTest : public testing::Test {
 protected:
  ExportDialogTest() { QSettings().clear(); }

  void compress_and_open(Recipe recipe, const ModelShape& shape = {}) {
    save_random_model(scratch / "model", shape);
    recipe.calibration = {.source = scratch.write("calibration.txt", make_random_text(2000, 1)),
                          .sample_count = 4,
                          .sequence_length = 32};
    recipe.evaluation.sample_count = 0;
    tasks::compress_model(scratch / "model", recipe, scratch / "study.h5", "cpu", {});
    driver.workspace.open_project(QString::fromStdString(scratch / "study.h5"));
    wait_until("the run", [&] { return driver.is_action_enabled("export"); });
  }

  void open_dialog() {
    driver.press_keys(QKeySequence("Ctrl+E"));
    driver.wait_for_dialog();
    wait_until("the sizes", [&] { return driver.get_label_text("export_size_dense") != "…"; });
  }

  QRadioButton& get_format_button(const std::string& format) const {
    return driver.find_child<QRadioButton>(("export_as_" + format).c_str());
  }
  std::string get_format_note(const std::string& format) const {
    return driver.get_label_text(("export_note_" + format).c_str());
  }

  void export_as(const std::string& format) {
    QTest::mouseClick(&get_format_button(format), Qt::LeftButton, {},
                      QPoint(8, get_format_button(format).height() / 2));
    driver.set_text("export_folder", QString::fromStdString(scratch / format));
    driver.click_dialog_button("Export");
    driver.wait_until_idle();
    QCoreApplication::sendPostedEvents(nullptr, QEvent::DeferredDelete);
  }

  ScratchDirectory scratch;
  WindowDriver driver;
};

TEST_F(ExportDialogTest, DisplayedSizeMatchesWrittenBytes) {
  scratch.write("model/tokenizer_config.json", R"({"eos_token": "a"})");
  compress_and_open({.method = Method::rtn, .quantization = QuantScheme{.symmetric = true}});
  for (const std::string format : {"dense", "compressed-tensors", "gptq", "gguf", "packed"}) {
    open_dialog();
    EXPECT_TRUE(get_format_button("compressed-tensors").isChecked());
    EXPECT_THAT(get_format_note(format), HasSubstr("Loads in "));
    const std::string displayed_size = driver.get_label_text(("export_size_" + format).c_str());
    export_as(format);

    std::int64_t written_bytes = 0;
    for (const auto& file : fs::directory_iterator(scratch / format))
      written_bytes += static_cast<std::int64_t>(file.file_size());
    EXPECT_EQ(displayed_size, views::format_size(written_bytes).toStdString()) << format;
    EXPECT_THAT(driver.get_label_text("activity"), StartsWith("Exported " + displayed_size));
  }
  EXPECT_TRUE(fs::exists(scratch / "gguf/Compressed-model-Q4_0-1MB.gguf"));
  EXPECT_EQ(Checkpoint(scratch / "packed").get_packed_layers().size(), 14);
}

TEST_F(ExportDialogTest, ShowsUnsupportedFormatReason) {
  compress_and_open({.method = Method::rtn, .quantization = QuantScheme{}}, {.num_key_value_heads = 4, .is_opt = true});
  open_dialog();
  for (const auto& [format, reason] : {std::pair("gptq", "symmetric"), {"gguf", "OPT"}, {"onnx", "Segment Anything"}}) {
    EXPECT_FALSE(get_format_button(format).isEnabled()) << format;
    EXPECT_THAT(get_format_note(format), HasSubstr(reason));
  }
  EXPECT_TRUE(get_format_button("compressed-tensors").isChecked());
}

TEST_F(ExportDialogTest, OpensWhileReaderIsBusy) {
  compress_and_open({.method = Method::magnitude, .sparsity = Sparsity{.fraction = 0.5}});
  const auto latch = std::make_shared<std::latch>(1);
  const auto blocking_task = [latch] {
    latch->wait();
    return 0;
  };
  driver.workspace.get_io_queue().post({}, blocking_task, [](int) {}, {});
  driver.press_keys(QKeySequence("Ctrl+E"));
  EXPECT_EQ(driver.get_label_text("export_size_packed"), "…");
  EXPECT_TRUE(get_format_button("dense").isChecked());
  EXPECT_THAT(get_format_note("gptq"), HasSubstr("only prunes"));
  latch->count_down();
  wait_until("the sizes", [&] { return driver.get_label_text("export_size_packed").ends_with('B'); });
}

TEST_F(ExportDialogTest, ReportsMissingModel) {
  compress_and_open({.method = Method::magnitude, .sparsity = Sparsity{.fraction = 0.5}});
  fs::remove_all(scratch / "model");
  open_dialog();
  EXPECT_TRUE(driver.find_child("export_problem").isVisible());
  EXPECT_THAT(driver.get_label_text("export_problem"), HasSubstr((scratch / "model").string()));
}

}  // namespace

}  // namespace espalier::test
