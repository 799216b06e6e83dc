#include <QCheckBox>
#include <QComboBox>
#include <QDialog>
#include <QDoubleSpinBox>
#include <QDropEvent>
#include <QListView>
#include <QMessageBox>
#include <QMimeData>
#include <QTabWidget>
#include <QTableView>
#include <QTest>
#include <algorithm>
#include <stdexcept>
#include <string>

#include "app/inputs/images.h"
#include "app/tasks/tasks.h"
#include "core/project/run_writer.h"
#include "core/project/sam_statistics.h"
#include "tests/gui/gui_fixtures.h"
#include "tests/gui/window_driver.h"
#include "tests/support/synthetic_statistics.h"
#include "tests/support/tiny_sam.h"
#include "views/sam/attention_views.h"
#include "views/sam/mask_renderer.h"
#include "views/sam/module_tables.h"
#include "views/sam/segment_view.h"

namespace espalier::test {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

/// Fixture for the widgets shared with language models, on stored Segment Anything runs.
class SamWindowTest : public GuiTest {
 protected:
  void SetUp() override {
    const Project stored = Project::open_or_create(scratch / "study.h5");
    add_run(stored, Method::minmax, 8, 0.9);
    add_run(stored, Method::refined, 8, 0.99);
    add_run(stored, Method::refined, 4, 0.875);
    driver.workspace.open_project(path_to_qstring(stored.get_path()));
    wait_until("the project", [&] { return driver.workspace.get_selection().get_run(); });
  }

  static void add_run(const Project& project, Method method, int bits, double iou) {
    const Recipe recipe{.method = method,
                        .quantization = QuantScheme{.bits = bits},
                        .calibration = {.source = "/photos"},
                        .sam = {.activation_bits = bits}};
    TensorView images{.type = DataType::i32, .shape = {1, 2}};
    std::ranges::fill(allocate_storage(images), std::byte{});
    RunWriter writer(project, {.model = {.name = "owner/sam"}, .kind = ModelKind::sam, .recipe = recipe}, images);
    writer.mark_done(1);
    store_quantizer_statistics(project, writer.get_record().id, {.bit_operation_ratio = 32.0 / bits});
    project.add_evaluation(writer.get_record().id,
                           {.kind = EvaluationKind::images,
                            .data_name = "eval",
                            .data_hash = "abc",
                            .sample_count = 5,
                            .box_prompt_count = 9,
                            .click_prompt_count = 9,
                            .metrics = {{&espalier::metrics::kBoxIou, {.value = iou, .tail = 0.5}},
                                        {&espalier::metrics::kClickIou, {0.625}},
                                        {&espalier::metrics::kBoxGroundTruthIou, {.value = 0.7, .reference = 0.75}}}});
  }
};

TEST_F(SamWindowTest, ShowsMaskMetricsAndSamTabs) {
  EXPECT_EQ(get_visible_tabs("views"),
            QStringList({"Overview", "Layer", "Curves", "Compare", "Keys", "Attention", "Segment"}));
  EXPECT_EQ(get_selected_run_text(), "Refined W4A4\nDone, box IoU 0.875");
  EXPECT_EQ(driver.get_label_text("iou_to_float"), "0.875");
  EXPECT_EQ(driver.get_label_text("iou_to_float_detail"), "worst 5% 0.500");
  EXPECT_EQ(driver.get_label_text("click_iou_to_float"), "0.625");
  EXPECT_EQ(driver.get_label_text("iou_to_truth_detail"), "reference 0.750");
  EXPECT_THAT(driver.get_label_text("remarks"), StartsWith("Simulated"));
  wait_until("the quantizer statistics", [&] { return driver.get_label_text("bit_operations") == "8×"; });
  EXPECT_THAT(driver.get_label_text("bit_operations_detail"), HasSubstr("theoretical"));
  EXPECT_EQ(get_visible_tabs("overview_tables"), QStringList({"Layers", "Quantizers"}));
  EXPECT_FALSE(driver.is_action_enabled("find_damage"));
}

TEST_F(SamWindowTest, PlotsIouVersusBitsPerMethod) {
  click_tab("views", "Curves");
  const QAbstractItemModel& points = wait_for_table("curve_points", 3);
  const auto get_row_text = [&](int index) {
    return get_cell_text(points, index, 0) + ' ' + get_cell_text(points, index, 3) + ' ' +
           get_cell_text(points, index, 4);
  };
  EXPECT_THAT((std::vector{get_row_text(0), get_row_text(1), get_row_text(2)}),
              testing::ElementsAre("MinMax 8 0.9", "Refined 4 0.875", "Refined 8 0.99"));
}

TEST_F(SamWindowTest, SweepDialogCountsSamRuns) {
  driver.click("sweep");
  driver.toggle_checkbox("sweep_omse");
  EXPECT_THAT(driver.get_label_text("sweep_plan"), StartsWith("6 runs"));
  driver.click_dialog_button("Cancel");
}

TEST_F(SamWindowTest, EditsSamSettings) {
  EXPECT_EQ(driver.window.findChild<QWidget*>("sparsity"), nullptr);
  EXPECT_EQ(driver.window.findChild<QWidget*>("calibration_length"), nullptr);
  EXPECT_FALSE(driver.find_child("big").isVisible());
  driver.select_item("method", "PTQ4SAM-L");
  driver.select_item("activation_bits", "6");
  driver.toggle_checkbox("big");
  driver.set_text("peak_height", "0.02");
  driver.set_text("steps", "50");
  driver.set_text("annotations", "/coco.json");
  EXPECT_EQ(get_recipe().sam, (SamSettings{.activation_bits = 6,
                                           .use_big = false,
                                           .peak_height = 0.02,
                                           .step_count = 50,
                                           .annotations_path = "/coco.json"}));

  driver.select_item("method", "Refined");
  driver.select_item("target", "onnx");
  EXPECT_EQ(format_recipe(get_recipe()), "Refined W8A8, static");
  EXPECT_TRUE(driver.is_action_enabled("run"));
  driver.set_text("calibration_source", "");
  EXPECT_THAT(driver.get_label_text("recipe_problem"), HasSubstr("calibration images"));

  driver.open_model(path_to_qstring(save_random_model(scratch / "model")));
  EXPECT_EQ(get_recipe(), apply_default_compression({}));
  EXPECT_TRUE(driver.find_child("sparsity").isEnabled());
}

/// Fixture for the Keys and Attention tabs and the quantizer ranking, on a stored run whose model is unavailable.
class QuantizerViewsTest : public GuiTest {
 protected:
  void SetUp() override {
    const Project stored = Project::open_or_create(scratch / "study.h5");
    unfinished_run_id = start_run(stored).get_record().id;
    RunWriter writer = start_run(stored);
    std::vector<StoredLayer> layers;
    for (const AttentionRecord& attention : statistics.attentions) {
      for (const char* suffix : {".q", ".k"}) layers.push_back({{attention.name + suffix, suffix, 0, 4, 4}});
    }
    writer.add_block(layers, 1);
    writer.mark_done(1);
    store_quantizer_statistics(stored, writer.get_record().id, statistics);
    driver.workspace.open_project(path_to_qstring(stored.get_path()));
    wait_until("the project", [&] { return driver.workspace.get_selection().get_run(); });
  }

  static RunWriter start_run(const Project& stored) {
    const Recipe ptq4sam{.method = Method::ptq4sam_s, .quantization = QuantScheme{}, .calibration = {"/photos"}};
    return {stored,
            {.model = {.name = "owner/sam"}, .kind = ModelKind::sam, .recipe = ptq4sam, .block_count = 1},
            {.type = DataType::i32, .shape = {0, 1}}};
  }

  /// Returns the bimodality column, such as "no yes no no ".
  std::string get_bimodal_flags() const {
    std::string flags;
    const QAbstractItemModel& list = wait_for_table("verdicts", statistics.attentions.size());
    for (int row = 0; row < list.rowCount(); ++row) flags += get_cell_text(list, row, views::KeysView::bimodal) + ' ';
    return flags;
  }

  /// Locates a drag handle by moving the mouse across the plot until the cursor has `shape`.
  QPoint find_drag_handle(Qt::CursorShape shape) const {
    QWidget& plot = driver.find_child("key_density");
    plot.grab();
    QApplication::processEvents();
    const QPoint step = shape == Qt::SplitVCursor ? QPoint(0, 1) : QPoint(1, 0);
    QPoint point = shape == Qt::SplitVCursor ? QPoint(plot.width() * 3 / 4, 0) : QPoint(0, plot.height() / 4);
    for (; plot.rect().contains(point); point += step) {
      move_mouse(plot, point);
      if (plot.cursor().shape() == shape) return point + 6 * step;
    }
    throw std::runtime_error("no position in key_density has the requested cursor shape");
  }

  std::string get_plot_title(const char* plot) const { return driver.find_child(plot).accessibleName().toStdString(); }
  std::string get_selected_layer_name() { return driver.workspace.get_selection().get_layer()->name; }

  const QuantizerStatistics statistics = make_synthetic_statistics();
  std::string unfinished_run_id;
};

TEST_F(QuantizerViewsTest, PeakHeightDragIsOneUndoStep) {
  click_tab("views", "Keys");
  EXPECT_EQ(get_bimodal_flags(), "no yes no no ");
  EXPECT_EQ(driver.get_label_text("bimodal_tally"), "Bimodal keys: 1 of 4 attentions");
  EXPECT_THAT(get_plot_title("key_density"), HasSubstr("Decoder 0, token to image"));

  QWidget& plot = driver.find_child("key_density");
  const QPoint threshold_handle = find_drag_handle(Qt::SplitVCursor);
  QTest::mousePress(&plot, Qt::LeftButton, {}, threshold_handle);
  for (int y = threshold_handle.y(); y < plot.height() && get_bimodal_flags() == "no yes no no "; ++y) {
    move_mouse(plot, {threshold_handle.x(), y}, Qt::LeftButton);
  }
  EXPECT_EQ(get_bimodal_flags(), "no yes yes no ");
  QTest::mouseRelease(&plot, Qt::LeftButton);
  // The threshold is now just below the lower peak of the third attention module.
  const Density& asymmetric_density = statistics.attentions[2].keys_before.density;
  const double low_peak = asymmetric_density.values[find_peaks(asymmetric_density, 0.001, 32).back()] /
                          compute_peak_threshold(asymmetric_density, 1);
  EXPECT_NEAR(get_recipe().sam.peak_height, low_peak, 0.0006);
  EXPECT_DOUBLE_EQ(driver.find_child<QDoubleSpinBox>("keys_peak_height").value(), get_recipe().sam.peak_height);

  driver.press_keys(QKeySequence::Undo);
  EXPECT_EQ(get_recipe().sam, SamSettings{});
  EXPECT_EQ(get_bimodal_flags(), "no yes no no ");
}

TEST_F(QuantizerViewsTest, BandDragSetsPeakDistance) {
  click_tab("views", "Keys");
  ASSERT_EQ(get_bimodal_flags(), "no yes no no ");
  QWidget& plot = driver.find_child("key_density");
  const QPoint band_edge = find_drag_handle(Qt::SplitHCursor);
  drag_mouse(plot, band_edge, band_edge - QPoint(plot.width() / 5, 0));
  EXPECT_GT(get_recipe().sam.peak_distance, 50);
  EXPECT_EQ(get_recipe().sam.peak_height, SamSettings{}.peak_height);
  EXPECT_EQ(get_bimodal_flags(), "no yes no yes ");

  driver.click("reset_thresholds");
  EXPECT_EQ(get_recipe().sam, SamSettings{});
}

TEST_F(QuantizerViewsTest, ThresholdFieldsSyncWithRecipe) {
  click_tab("views", "Keys");
  driver.set_text("keys_peak_distance", "120");
  QTest::keyClick(&driver.find_child("keys_peak_distance"), Qt::Key_Return);
  EXPECT_EQ(get_recipe().sam.peak_distance, 120);
  EXPECT_EQ(get_bimodal_flags(), "no no no no ");
  driver.set_text("peak_distance", "60");
  EXPECT_EQ(get_bimodal_flags(), "no yes no yes ");
}

TEST_F(QuantizerViewsTest, AttentionTabFollowsKeysSelection) {
  click_tab("views", "Keys");
  wait_for_table("verdicts", 4);
  click_row("verdicts", 3);
  EXPECT_EQ(get_selected_layer_name(), "decoder.1.back.q");

  click_tab("views", "Attention");
  const QAbstractItemModel& list = wait_for_table("softmaxes", 4);
  for (int row = 0; row < 4; ++row) {
    EXPECT_TRUE(is_cell_near(list, row, views::AttentionView::tau, 2));
    EXPECT_TRUE(
        is_cell_near(list, row, views::AttentionView::error, statistics.attentions[row].tau_candidates[1].error));
  }
  EXPECT_THAT(get_plot_title("softmax_levels"), HasSubstr("Decoder 1, image to token"));
  // The lowest level is 2^-8, and 18 of the 50 equal bins lie below it.
  EXPECT_EQ(driver.find_child("softmax_levels").accessibleDescription().toStdString(),
            "Lines: 15 AGQ levels, τ = 2. 36.0% of values are below the lowest level.");
  QTest::keyClick(&driver.find_child("softmaxes"), Qt::Key_Home, Qt::ControlModifier);
  EXPECT_THAT(get_plot_title("softmax_levels"), HasSubstr("Encoder 0"));
}

TEST_F(QuantizerViewsTest, RankingSelectsQuantizerLayer) {
  click_tab("overview_tables", "Quantizers");
  const QAbstractItemModel& ranking = wait_for_table("quantizers", 3);
  EXPECT_EQ(get_cell_text(ranking, 0, views::QuantizerRanking::tensor), "keys");
  EXPECT_TRUE(is_cell_near(ranking, 0, views::QuantizerRanking::output_error, 0.4));
  EXPECT_TRUE(is_cell_near(ranking, 2, views::QuantizerRanking::output_error, 0.001));
  click_row("quantizers", 0);
  EXPECT_EQ(get_selected_layer_name(), "decoder.1.self.q");

  driver.find_child<QTableView>("quantizers").sortByColumn(views::QuantizerRanking::bits, Qt::DescendingOrder);
  open_row("quantizers", 0);
  EXPECT_EQ(get_selected_layer_name(), "decoder.0.cross.k");
  const auto& tabs = driver.find_child<QTabWidget>("views");
  EXPECT_EQ(tabs.tabText(tabs.currentIndex()), "Layer");
}

TEST_F(QuantizerViewsTest, ReportsMissingStatistics) {
  click_tab("views", "Keys");
  wait_for_table("verdicts", 4);
  driver.workspace.select_run(unfinished_run_id);
  wait_until("the message", [&] { return driver.find_child("keys_page_message").isVisible(); });
  EXPECT_THAT(driver.get_label_text("keys_page_message"), HasSubstr("has no quantizer statistics yet"));
}

namespace fs = std::filesystem;

/// Fixture that runs a tiny Segment Anything model through the real engine.
class SegmentPageTest : public GuiTest {
 protected:
  void SetUp() override { driver.open_model(path_to_qstring(save_random_sam(scratch / "sam"))); }

  fs::path save_random_image(const fs::path& name, std::uint32_t seed) const {
    const Image image = make_random_image(seed);
    fs::path path = scratch.write(name, "");
    views::crop_to_qimage(image, {0, 0, image.width, image.height}, {image.width, image.height})
        .save(path_to_qstring(path));
    return path;
  }

  RunRecord run_quantization() {
    for (std::uint32_t i = 0; i < 6; ++i)
      save_random_image(fmt::format("{}/{}.png", i < 3 ? "calibration" : "scored", i), i);
    driver.set_text("calibration_source", path_to_qstring(scratch / "calibration"));
    driver.set_text("evaluation_source", path_to_qstring(scratch / "scored"));
    driver.select_item("bits", "4");
    return run_recipe();
  }

  void drop_image(const fs::path& file) const {
    QMimeData data;
    data.setUrls({QUrl::fromLocalFile(path_to_qstring(file))});
    QDragEnterEvent enter_event({50, 50}, Qt::CopyAction, &data, Qt::LeftButton, {});
    QDropEvent drop_event({50, 50}, Qt::CopyAction, &data, Qt::LeftButton, {});
    QApplication::sendEvent(&driver.find_child("segment_page"), &enter_event);
    QApplication::sendEvent(&driver.find_child("segment_page"), &drop_event);
  }

  void wait_for_image(const fs::path& file) const {
    wait_until("the image", [&] { return driver.get_label_text("photo_name") == file.filename(); });
  }

  views::ImageCanvas& get_canvas() const { return driver.find_child<views::ImageCanvas>("photo_canvas"); }

  /// `x` and `y` are in image pixels.
  QPoint to_canvas_point(double x, double y) const {
    const QRectF area = get_canvas().get_image_rect();
    return (area.topLeft() + QPointF(x, y) * area.width() / make_random_image(0).width).toPoint();
  }

  Mask predict_mask(engine::Segmenter segmenter, const fs::path& file) const {
    segmenter.set_image(load_image(file), {});
    return segmenter.predict_mask(get_canvas().get_prompt());
  }

  Mask predict_run_mask(const RunRecord& run, bool use_reference, const fs::path& file) const {
    return predict_mask(tasks::load_mask_predictor(get_project().get_path(), run.id, use_reference, {}, {}), file);
  }

  void wait_for_iou(double value) const {
    const std::string text = fmt::format("IoU {:.3f}", value);
    wait_until(text, [&] { return driver.get_label_text("mask_iou") == text; });
  }

  Mask save_and_load_mask() const {
    const fs::path file = scratch / "mask.png";
    fs::remove(file);
    driver.click("save_mask");
    driver.select_file(path_to_qstring(scratch / "mask"));
    wait_until("the mask file", [&] { return fs::exists(file); });
    const Image saved = load_image(file);
    Mask mask{saved.width, saved.height};
    for (std::size_t i = 0; i < saved.pixels.size(); i += 3) mask.pixels.push_back(saved.pixels[i] / 255);
    return mask;
  }
};

TEST_F(SegmentPageTest, PredictsAndSavesReferenceMaskWithoutRun) {
  const fs::path file = save_random_image("<b>cat.png", 1);
  click_tab("views", "Segment");
  driver.click("open_photo");
  driver.select_file(path_to_qstring(file));
  wait_for_image(file);
  EXPECT_FALSE(driver.find_child("save_mask").isEnabled());

  QTest::mouseClick(&get_canvas(), Qt::LeftButton, {}, to_canvas_point(30, 20));
  ASSERT_EQ(get_canvas().get_prompt().clicks.size(), 1);
  EXPECT_NEAR(get_canvas().get_prompt().clicks[0].x, 30, 0.2);
  EXPECT_NEAR(get_canvas().get_prompt().clicks[0].y, 20, 0.2);
  wait_until("the mask", [&] { return driver.get_label_text("mask_iou") == "Reference mask"; });
  const Mask expected = predict_mask(tasks::load_mask_predictor(scratch / "sam", {}, {}), file);
  EXPECT_GT(compute_area(expected), 0);
  EXPECT_EQ(save_and_load_mask(), expected);

  driver.click("clear_prompt");
  EXPECT_EQ(driver.get_label_text("mask_iou"), "");
}

TEST_F(SegmentPageTest, ComparesMasksForLatestPrompt) {
  const RunRecord quantized_run = run_quantization();
  const fs::path file = save_random_image("dropped.png", 9);
  click_tab("views", "Segment");
  drop_image(file);
  wait_for_image(file);

  QTest::mouseClick(&get_canvas(), Qt::LeftButton, {}, to_canvas_point(5, 5));
  drag_mouse(get_canvas(), to_canvas_point(60, 50), to_canvas_point(10, -20));
  QTest::mouseClick(&get_canvas(), Qt::LeftButton, Qt::ControlModifier, to_canvas_point(20, 40));
  QTest::mouseClick(&get_canvas(), Qt::LeftButton, Qt::ShiftModifier, to_canvas_point(40, 20));
  QTest::mouseClick(&get_canvas(), Qt::LeftButton, Qt::ShiftModifier, to_canvas_point(50, 20));
  QTest::keyClick(&get_canvas(), Qt::Key_Backspace);
  const Prompt& prompt = get_canvas().get_prompt();
  EXPECT_NEAR(prompt.box.value().left, 10, 0.2);
  EXPECT_EQ(prompt.box->top, 0);
  EXPECT_NEAR(prompt.box->bottom, 50, 0.2);
  ASSERT_EQ(prompt.clicks.size(), 2);
  EXPECT_FALSE(prompt.clicks[0].is_foreground);
  EXPECT_TRUE(prompt.clicks[1].is_foreground);

  const Mask reference_mask = predict_run_mask(quantized_run, true, file);
  const Mask quantized_mask = predict_run_mask(quantized_run, false, file);
  ASSERT_NE(reference_mask, quantized_mask);
  wait_for_iou(compute_iou(reference_mask, quantized_mask));
  EXPECT_EQ(save_and_load_mask(), quantized_mask);
  driver.select_item("shown_masks", "Reference");
  EXPECT_EQ(save_and_load_mask(), reference_mask);

  driver.select_item("method", "MinMax");
  const RunRecord minmax_run = run_recipe();
  click_tab("views", "Segment");
  wait_for_iou(compute_iou(reference_mask, predict_run_mask(minmax_run, false, file)));
}

TEST_F(SegmentPageTest, GallerySortsByIouAndReportsMissingImage) {
  const RunRecord quantized_run = run_quantization();
  std::vector<ImageScore> scores = load_gallery(get_project(), quantized_run.id, quantized_run.evaluations.at(0));
  ASSERT_EQ(scores.size(), 3);
  std::ranges::sort(scores, {}, &ImageScore::iou_to_reference);
  fs::remove(scores[1].path);
  click_tab("views", "Segment");
  auto& list = driver.find_child<QListView>("gallery");
  wait_until("the gallery", [&] { return list.model()->rowCount() == 3; });
  const auto select_gallery_row = [&](int row) {
    QTest::mouseClick(list.viewport(), Qt::LeftButton, {}, list.visualRect(list.model()->index(row, 0)).center());
    wait_for_image(scores[row].path);
    EXPECT_EQ(get_canvas().get_prompt(), Prompt{scores[row].worst_box});
    EXPECT_EQ(driver.get_label_text("mask_iou"), fmt::format("IoU {:.3f}", scores[row].worst_iou));
    EXPECT_THAT(get_cell_text(*list.model(), row, 0),
                HasSubstr(fmt::format("Mean {:.3f}", scores[row].iou_to_reference)));
  };

  select_gallery_row(0);
  EXPECT_FALSE(driver.find_child("segment_warning").isVisible());
  EXPECT_NEAR(compute_iou(predict_run_mask(quantized_run, true, scores[0].path),
                          predict_run_mask(quantized_run, false, scores[0].path)),
              scores[0].worst_iou, 0.01);
  select_gallery_row(1);
  EXPECT_THAT(driver.get_label_text("segment_warning"), HasSubstr("no longer exists"));
  wait_until("the caption", [&] { return get_cell_text(*list.model(), 1, 0).ends_with("Missing or changed"); });
}

TEST_F(SegmentPageTest, ReportsCorruptImage) {
  click_tab("views", "Segment");
  drop_image(scratch.write("broken.jpg", "not a picture"));
  EXPECT_THAT(dynamic_cast<QMessageBox&>(driver.wait_for_dialog()).text().toStdString(),
              HasSubstr("broken.jpg is corrupt"));
  driver.wait_for_dialog().reject();
}

TEST_F(SegmentPageTest, ReportsMissingModel) {
  click_tab("views", "Segment");
  fs::remove_all(scratch / "sam");
  drop_image(save_random_image("good.png", 1));
  wait_until("the warning", [&] { return driver.find_child("segment_warning").isVisible(); });
  EXPECT_THAT(driver.get_label_text("segment_warning"), HasSubstr("does not exist"));
  EXPECT_FALSE(driver.find_child("segment_progress").isVisible());
}

}  // namespace

}  // namespace espalier::test
