#pragma once

#include <QImage>
#include <QObject>
#include <QSplitter>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "app/gui/workspace/job_runner.h"
#include "core/common/job.h"
#include "core/config/run_record.h"
#include "core/project/sam_statistics.h"
#include "views/sam/mask_renderer.h"

namespace espalier::views {
class SegmentView;
}

namespace espalier::gui {

/// The predicted masks for one prompt, sampled for display.
struct MaskPrediction {
  std::shared_ptr<const views::MaskPair> masks;
  QImage samples;             ///< See `views::sample_masks`.
  std::optional<double> iou;  ///< Unset without a quantized mask.
};

MaskPrediction make_prediction(views::MaskPair masks, const QSize& preview_size);

/// Runs the reference and quantized models on a dedicated thread, so it blocks neither heatmap rendering nor runs.
class MaskPredictor : public QObject {
  Q_OBJECT

 public:
  /// The models to load and the image to encode before predicting a mask.
  struct Context {
    ModelIdentity model;  ///< Only `name` is set if there is no run.
    std::string project_path;
    std::string run_id;  ///< Empty to use only the reference model.
    std::string device;
    std::shared_ptr<const Image> image;
    QSize preview_size;

    bool operator==(const Context&) const = default;
  };

  MaskPredictor();
  ~MaskPredictor() override;

  /// Replaces any pending request. A different `context` cancels the running job, but unchanged models and embeddings
  /// stay cached. An empty `prompt` only loads the models and encodes the image.
  void request_prediction(const Context& context, const Prompt& prompt);
  /// Cancels the running and pending requests. The models stay loaded.
  void cancel();
  void unload_models();

 signals:
  void progress_changed(const espalier::Progress& progress);
  /// `prediction.masks` is null for an empty prompt.
  void finished(const espalier::gui::MaskPrediction& prediction);
  void failed(const QString& error_message);

 private:
  class ModelPair;

  /// Runs one prompt at a time. Its result is emitted even if a newer prompt is pending, so masks update during a drag.
  void start_pending_prompt();

  Context context_;
  std::optional<Prompt> pending_prompt_;
  std::unique_ptr<ModelPair> models_;  ///< Accessed only on the worker thread.
  LatestJobRunner job_;
};

class Gallery;
class Workspace;

/// The Segment tab: opens images and predicts masks for prompts with the selected run and its reference model.
class SegmentPage : public QSplitter {
 public:
  explicit SegmentPage(Workspace& workspace);

 protected:
  void showEvent(QShowEvent* event) override;
  void dragEnterEvent(QDragEnterEvent* event) override;
  void dropEvent(QDropEvent* event) override;

 private:
  struct LoadedImage {
    QString path;
    std::shared_ptr<const Image> image;  ///< Null if the file cannot be loaded and only stored masks exist.
    QImage preview;
    QSize size;
    QString error_message;
    Prompt prompt;  ///< Set for gallery images; `prediction` then holds its stored masks.
    MaskPrediction prediction;
  };

  static LoadedImage make_loaded_image(const QString& path, Image image);
  static LoadedImage make_loaded_image(const ImageScore& score);
  void load_async(const std::function<LoadedImage()>& loader);
  void open_file(const QString& path);
  void show_image(const LoadedImage& loaded);

  MaskPredictor::Context get_current_context() const;
  void update_from_workspace();
  void request_prediction();
  void show_prediction(const MaskPrediction& prediction);

  void show_open_image_dialog();
  void save_displayed_mask();

  Workspace& workspace_;
  views::SegmentView* view_;
  Gallery* gallery_;
  LoadedImage loaded_;
  MaskPredictor::Context context_;
  MaskPrediction prediction_;
  MaskPredictor predictor_;
  WorkQueue io_queue_;
};

}  // namespace espalier::gui
