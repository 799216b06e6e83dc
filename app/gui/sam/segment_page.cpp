#include "app/gui/sam/segment_page.h"

#include <QDropEvent>
#include <QFileDialog>
#include <QMimeData>
#include <QStandardPaths>
#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "app/gui/common/dialogs.h"
#include "app/gui/common/paths.h"
#include "app/gui/sam/gallery.h"
#include "app/gui/workspace/workspace.h"
#include "app/inputs/images.h"
#include "app/tasks/tasks.h"
#include "core/config/run_record.h"
#include "views/common/format.h"
#include "views/sam/segment_view.h"

namespace espalier::gui {
namespace {

/// Caches one loaded model and the embedding of its last image.
class CachedSegmenter {
 public:
  /// Reloads the model if `cache_key`, which identifies the weights and device, has changed, then encodes `image`.
  void load_and_encode(const std::vector<std::string>& cache_key,
                       const std::function<engine::Segmenter(const Job&)>& load_segmenter,
                       const std::shared_ptr<const Image>& image, const std::function<Job(const char*)>& make_job) {
    if (!segmenter_ || cache_key != cache_key_) {
      clear();
      segmenter_.emplace(load_segmenter(make_job("Loading")));
      cache_key_ = cache_key;
    }
    if (image == encoded_image_) return;
    encoded_image_.reset();
    segmenter_->set_image(*image, make_job("Encoding the image with"));
    encoded_image_ = image;
  }

  void clear() {
    segmenter_.reset();
    encoded_image_.reset();
  }

  Mask predict_mask(const Prompt& prompt) const { return segmenter_->predict_mask(prompt); }

 private:
  std::vector<std::string> cache_key_;
  std::optional<engine::Segmenter> segmenter_;
  std::shared_ptr<const Image> encoded_image_;
};

/// Returns a function that creates a sub-job of `job` whose progress text names the step and `model_name`.
auto make_job_factory(const char* model_name, const Job& job) {
  return [model_name, &job](const char* step) {
    job.throw_if_stopped();
    const std::string activity = fmt::format("{} the {} model…", step, model_name);
    job.on_progress({.message = activity});
    return Job{.stop_token = job.stop_token, .on_progress = [&job, activity](const Progress& progress) {
                 job.on_progress({.message = activity, .fraction = progress.fraction});
               }};
  };
}

constexpr QSize kMaxPreviewSize(2048, 2048);

/// Returns an empty string unless one image is dropped, so the main window still receives projects and models.
QString get_dropped_image_path(const QDropEvent& event) {
  const QString path = get_dropped_path(event);
  const std::string extension = '.' + QFileInfo(path).suffix().toLower().toStdString();
  return std::ranges::contains(get_image_extensions(), extension) ? path : QString();
}

}  // namespace

class MaskPredictor::ModelPair {
 public:
  MaskPrediction predict(const Context& context, const Prompt& prompt, const Job& job) {
    const bool has_run = !context.run_id.empty();
    const auto make_loader = [&](bool is_reference) {
      return [&, is_reference](const Job& load_job) {
        return has_run ? tasks::load_mask_predictor(context.project_path, context.run_id, is_reference, context.device,
                                                    load_job)
                       : tasks::load_mask_predictor(context.model.name, context.device, load_job);
      };
    };
    reference_.load_and_encode({context.model.name, context.model.hash, context.device}, make_loader(true),
                               context.image, make_job_factory("reference", job));
    if (has_run) {
      quantized_.load_and_encode({context.project_path, context.run_id, context.device}, make_loader(false),
                                 context.image, make_job_factory("quantized", job));
    }
    if (views::is_empty(prompt)) return {};
    return make_prediction(
        {reference_.predict_mask(prompt), has_run ? std::optional(quantized_.predict_mask(prompt)) : std::nullopt},
        context.preview_size);
  }

  void clear() {
    reference_.clear();
    quantized_.clear();
  }

 private:
  CachedSegmenter reference_;
  CachedSegmenter quantized_;
};

MaskPrediction make_prediction(views::MaskPair masks, const QSize& preview_size) {
  MaskPrediction prediction{
      .samples = views::sample_masks(masks, {0, 0, masks.reference.width, masks.reference.height}, preview_size)};
  if (masks.quantized) prediction.iou = compute_iou(masks.reference, *masks.quantized);
  prediction.masks = std::make_shared<const views::MaskPair>(std::move(masks));
  return prediction;
}

MaskPredictor::MaskPredictor() : models_(std::make_unique<ModelPair>()) {}

MaskPredictor::~MaskPredictor() = default;

void MaskPredictor::request_prediction(const Context& context, const Prompt& prompt) {
  if (context != context_) cancel();
  context_ = context;
  pending_prompt_ = prompt;
  start_pending_prompt();
}

void MaskPredictor::start_pending_prompt() {
  if (job_.is_busy() || !pending_prompt_) return;
  job_.start(
      [this, context = context_, prompt = *std::exchange(pending_prompt_, std::nullopt)](const Job& job) {
        const auto on_progress = [&](const Progress& progress) {
          job_.post_to_ui(job, [this, progress] { emit progress_changed(progress); });
        };
        return models_->predict(context, prompt, {job.stop_token, on_progress});
      },
      [this](const MaskPrediction& prediction) {
        start_pending_prompt();
        emit finished(prediction);
      },
      [this](const Failure& failure) {
        cancel();
        emit failed(failure.message);
      });
}

void MaskPredictor::cancel() {
  job_.cancel();
  context_ = {};
  pending_prompt_.reset();
}

void MaskPredictor::unload_models() {
  cancel();
  job_.start(
      [this](const Job&) {
        models_->clear();
        return true;
      },
      [](bool) {}, [this](const Failure& failure) { emit failed(failure.message); });
}

SegmentPage::SegmentPage(Workspace& workspace)
    : workspace_(workspace), view_(new views::SegmentView), gallery_(new Gallery(workspace)) {
  setObjectName("segment_page");
  setAcceptDrops(true);
  setChildrenCollapsible(false);
  addWidget(view_);
  addWidget(gallery_);
  setStretchFactor(0, 1);
  setSizes({1, 1});

  connect(&workspace, &Workspace::model_changed, this, &SegmentPage::update_from_workspace);
  connect(&workspace, &Workspace::device_detected, this, &SegmentPage::update_from_workspace);
  connect(&workspace.get_selection(), &views::Selection::run_changed, this, &SegmentPage::update_from_workspace);
  connect(view_, &views::SegmentView::open_requested, this, &SegmentPage::show_open_image_dialog);
  connect(view_, &views::SegmentView::save_requested, this, &SegmentPage::save_displayed_mask);
  connect(&view_->canvas(), &views::ImageCanvas::prompt_changed, this, &SegmentPage::request_prediction);
  connect(gallery_, &Gallery::image_selected, this,
          [this](const ImageScore& score) { load_async([score] { return make_loaded_image(score); }); });

  connect(&predictor_, &MaskPredictor::progress_changed, view_, &views::SegmentView::show_progress);
  connect(&predictor_, &MaskPredictor::finished, this, [this](const MaskPrediction& prediction) {
    view_->show_progress(std::nullopt);
    if (prediction.masks && !views::is_empty(view_->canvas().get_prompt())) show_prediction(prediction);
  });
  connect(&predictor_, &MaskPredictor::failed, this, [this](const QString& error_message) {
    view_->show_progress(std::nullopt);
    view_->show_warning("Mask prediction failed: " + error_message);
    if (view_->canvas().get_prompt() != loaded_.prompt) show_prediction({});
  });
}

void SegmentPage::showEvent(QShowEvent* event) {
  QSplitter::showEvent(event);
  update_from_workspace();
}

void SegmentPage::dragEnterEvent(QDragEnterEvent* event) {
  if (!get_dropped_image_path(*event).isEmpty()) accept_as_copy(*event);
}

void SegmentPage::dropEvent(QDropEvent* event) {
  accept_as_copy(*event);
  open_file(get_dropped_image_path(*event));
}

SegmentPage::LoadedImage SegmentPage::make_loaded_image(const QString& path, Image image) {
  const QSize size(image.width, image.height);
  QImage preview = views::crop_to_qimage(image, {QPoint(), size}, kMaxPreviewSize);
  return {path, std::make_shared<const Image>(std::move(image)), std::move(preview), size};
}

SegmentPage::LoadedImage SegmentPage::make_loaded_image(const ImageScore& score) {
  views::MaskPair masks = decode_stored_masks(score);
  LoadedImage loaded{.path = views::to_qstring(score.path), .size = {score.width, score.height}};
  try {
    loaded = make_loaded_image(loaded.path, load_evaluated_image(score));
  } catch (const InputError& error) {
    loaded.error_message = QString(error.what()) + ". Showing its stored masks.";
    loaded.preview =
        QImage(loaded.size.scaled(kMaxPreviewSize.boundedTo(loaded.size), Qt::KeepAspectRatio), QImage::Format_RGB32);
    loaded.preview.fill(Qt::darkGray);
  }
  loaded.prompt.box = score.worst_box;
  loaded.prediction = make_prediction(std::move(masks), loaded.preview.size());
  return loaded;
}

void SegmentPage::load_async(const std::function<LoadedImage()>& loader) {
  io_queue_.post(
      "open", loader, [this](const LoadedImage& loaded) { show_image(loaded); },
      [this](const Failure& failure) { emit workspace_.failed("The image cannot be opened.", failure.message); });
}

void SegmentPage::open_file(const QString& path) {
  load_async([path] { return make_loaded_image(path, load_image(path.toStdString())); });
}

void SegmentPage::show_image(const LoadedImage& loaded) {
  loaded_ = loaded;
  views::ImageCanvas& canvas = view_->canvas();
  const QSignalBlocker blocker(canvas);
  canvas.show_image(loaded.preview, loaded.size);
  canvas.set_prompt(loaded.prompt);
  canvas.setEnabled(loaded.image != nullptr);
  view_->show_name(QFileInfo(loaded.path).fileName());
  show_prediction(loaded.prediction);
  request_prediction();
}

MaskPredictor::Context SegmentPage::get_current_context() const {
  MaskPredictor::Context context{.model = {.name = workspace_.get_model().name.toStdString()},
                                 .device = workspace_.get_device().toStdString(),
                                 .image = loaded_.image,
                                 .preview_size = loaded_.preview.size()};
  if (const RunRecord* run = workspace_.get_selection().get_run()) {
    context.model = run->model;
    context.project_path = workspace_.get_project_path().toStdString();
    if (has_final_weights(*run)) context.run_id = run->id;
  }
  return context;
}

void SegmentPage::update_from_workspace() {
  if (workspace_.get_active_model_kind() != ModelKind::sam) {
    predictor_.unload_models();
    context_ = {};
    return;
  }
  if (!isVisible()) return;
  gallery_->update_from_selection();
  if (get_current_context() == context_) return;
  show_prediction({});
  request_prediction();
}

void SegmentPage::request_prediction() {
  const MaskPredictor::Context previous = std::exchange(context_, get_current_context());
  const RunRecord* run = workspace_.get_selection().get_run();
  QString warning = loaded_.error_message;
  if (warning.isEmpty() && run && !has_final_weights(*run)) {
    warning = QString("This run %1, so only the reference model predicts masks.")
                  .arg(run->has_weights ? "is not finished" : "no longer has its weights");
  }
  view_->show_warning(warning);
  if (context_ != previous) view_->show_progress(std::nullopt);

  const Prompt& prompt = view_->canvas().get_prompt();
  if (views::is_empty(prompt)) show_prediction({});
  if (context_.image) {
    predictor_.request_prediction(context_, prompt);
  } else {
    predictor_.cancel();
  }
}

void SegmentPage::show_prediction(const MaskPrediction& prediction) {
  prediction_ = prediction;
  view_->show_masks(prediction.samples, prediction.iou);
}

void SegmentPage::show_open_image_dialog() {
  QStringList patterns;
  for (const std::string& extension : get_image_extensions()) {
    patterns << '*' + views::to_qstring(extension) << '*' + views::to_qstring(extension).toUpper();
  }
  const QString directory = loaded_.image ? QFileInfo(loaded_.path).path()
                                          : QStandardPaths::writableLocation(QStandardPaths::PicturesLocation);
  QFileDialog& dialog = show_open_file_dialog(this, "Open image", "Images (" + patterns.join(' ') + ");;All files (*)",
                                              [this](const QString& path) { open_file(path); });
  dialog.setDirectory(directory);
  dialog.setOption(QFileDialog::HideNameFilterDetails);
}

void SegmentPage::save_displayed_mask() {
  const bool is_reference = view_->get_display_mode() == views::MaskDisplayMode::reference;
  const std::shared_ptr<const Mask> mask(prediction_.masks,
                                         is_reference ? &prediction_.masks->reference : &*prediction_.masks->quantized);
  const QString name = QFileInfo(loaded_.path).completeBaseName() + (is_reference ? "-float-mask" : "-mask");
  show_save_file_dialog(
      this, "Save mask", {"PNG images (*.png)"}, name, [this, mask](const QString& path, int /*filter*/) {
        io_queue_.post(
            {},
            [mask, path, on_existing = get_confirmed_policy(path)] {
              save_mask(*mask, path.toStdString(), on_existing);
              return path;
            },
            [this](const QString& saved_path) {
              emit workspace_.status_message_posted("Saved the mask as " + saved_path);
            },
            [this](const Failure& failure) { emit workspace_.failed("The mask cannot be saved.", failure.message); });
      });
}

}  // namespace espalier::gui
