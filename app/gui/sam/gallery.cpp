#include "app/gui/sam/gallery.h"

#include <QBoxLayout>
#include <QComboBox>
#include <QListView>
#include <QPixmap>
#include <QScrollBar>
#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>

#include "app/gui/workspace/workspace.h"
#include "app/inputs/images.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::gui {
namespace {

// Device pixel ratio for high-DPI screens.
constexpr int kThumbnailScale = 2;

struct ThumbnailResult {
  QImage image;
  QString error_message;
};

ThumbnailResult make_thumbnail(const ImageScore& score) {
  ThumbnailResult result;
  std::optional<Image> image;
  try {
    image = load_evaluated_image(score);
  } catch (const InputError& error) {
    result.error_message = error.what();
  }
  result.image = views::make_thumbnail(image ? &*image : nullptr, decode_stored_masks(score), score.worst_box,
                                       GalleryModel::kThumbnailSize * kThumbnailScale);
  return result;
}

QIcon make_icon(const QImage& image) {
  const QPixmap pixmap = QPixmap::fromImage(image);
  QIcon icon(pixmap);
  // Use the same pixmap when selected; otherwise Qt tints the masks with the highlight color.
  icon.addPixmap(pixmap, QIcon::Selected);
  return icon;
}

constexpr const char* kGalleryTag = "gallery";

QListView* make_gallery_view(GalleryModel* model) {
  auto* list = new QListView;
  list->setObjectName("gallery");
  list->setAccessibleName("Evaluation images");
  list->setViewMode(QListView::IconMode);
  list->setMovement(QListView::Static);
  list->setResizeMode(QListView::Adjust);
  list->setUniformItemSizes(true);
  list->setTextElideMode(Qt::ElideMiddle);
  list->setVerticalScrollMode(QListView::ScrollPerPixel);
  list->setHorizontalScrollBarPolicy(Qt::ScrollBarAlwaysOff);
  list->setIconSize(GalleryModel::kThumbnailSize);
  list->setGridSize(GalleryModel::kThumbnailSize + QSize(12, 2 * list->fontMetrics().height() + 14));
  list->setMinimumWidth(list->gridSize().width() + list->verticalScrollBar()->sizeHint().width() + 8);
  list->setModel(model);
  return list;
}

}  // namespace

views::MaskPair decode_stored_masks(const ImageScore& score) {
  if (score.width < 1 || score.height < 1)
    throw InputError("the stored masks of {} are corrupt: invalid size {}x{}", score.path, score.width, score.height);
  return {decode_rle(score.reference_rle, score.width, score.height),
          decode_rle(score.quantized_rle, score.width, score.height)};
}

Image load_evaluated_image(const ImageScore& score) {
  if (std::error_code ignored; !std::filesystem::exists(score.path, ignored)) {
    throw InputError("{} no longer exists", score.path);
  }
  Image image = load_image(score.path);
  if (image.width != score.width || image.height != score.height) {
    throw InputError("{} has changed since it was evaluated: its size is {}x{}, expected {}x{}", score.path,
                     image.width, image.height, score.width, score.height);
  }
  return image;
}

GalleryModel::GalleryModel(QObject* parent) : QAbstractListModel(parent) {}

void GalleryModel::set_scores(std::vector<ImageScore> scores) {
  std::erase_if(scores, [](const ImageScore& score) { return score.prompt_count == 0; });
  std::ranges::sort(scores, {}, &ImageScore::iou_to_reference);
  if (scores == scores_) return;
  beginResetModel();
  for (const auto& entry : thumbnails_) queue_.discard(QString::number(entry.first));
  thumbnails_.clear();
  scores_ = std::move(scores);
  endResetModel();
}

int GalleryModel::rowCount(const QModelIndex& parent) const {
  return parent.isValid() ? 0 : static_cast<int>(scores_.size());
}

const GalleryModel::Thumbnail& GalleryModel::get_thumbnail(int row) {
  const auto [entry, is_new] = thumbnails_.try_emplace(row);
  if (!is_new) return entry->second;
  QImage placeholder(kThumbnailSize, QImage::Format_ARGB32);
  placeholder.fill(Qt::transparent);
  entry->second.icon = make_icon(placeholder);
  const auto emit_data_changed = [this, row] { emit dataChanged(index(row), index(row)); };
  queue_.post(
      QString::number(row), [score = scores_[row]] { return make_thumbnail(score); },
      [this, row, emit_data_changed](const ThumbnailResult& result) {
        thumbnails_[row] = {make_icon(result.image), result.error_message};
        emit_data_changed();
      },
      [this, row, emit_data_changed](const Failure& failure) {
        thumbnails_[row].error_message = failure.message;
        emit_data_changed();
      });
  return entry->second;
}

QVariant GalleryModel::data(const QModelIndex& index, int role) const {
  if (!index.isValid()) return {};
  if (role == Qt::DecorationRole) return const_cast<GalleryModel*>(this)->get_thumbnail(index.row()).icon;
  const ImageScore& score = scores_[index.row()];
  const auto entry = thumbnails_.find(index.row());
  const QString error_message = entry == thumbnails_.end() ? QString() : entry->second.error_message;
  if (role == Qt::DisplayRole) {
    const QString name = views::to_qstring(std::filesystem::path(score.path).filename().string());
    return QString("Mean %1, worst %2\n")
               .arg(views::format_score(score.iou_to_reference), views::format_score(score.worst_iou)) +
           (error_message.isEmpty() ? name : QString("Missing or changed"));
  }
  if (role == Qt::ToolTipRole) {
    return views::escape_tooltip((error_message.isEmpty() ? views::to_qstring(score.path) : error_message) +
                                 QString("\nIoU against the reference masks. Box prompts: %1").arg(score.prompt_count));
  }
  return {};
}

Gallery::Gallery(Workspace& workspace)
    : workspace_(workspace),
      model_(new GalleryModel(this)),
      evaluation_combo_(new QComboBox),
      warning_label_(views::make_warning_label()) {
  evaluation_combo_->setObjectName("gallery_evaluation");
  evaluation_combo_->setAccessibleName("Evaluation");
  evaluation_combo_->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
  warning_label_->hide();
  QListView* list = make_gallery_view(model_);
  auto* layout = new QVBoxLayout(this);
  layout->addWidget(views::make_heading_label("Images, lowest IoU first"));
  layout->addWidget(evaluation_combo_);
  layout->addWidget(warning_label_);
  layout->addWidget(list);

  connect(evaluation_combo_, &QComboBox::currentIndexChanged, this, &Gallery::load_scores);
  const auto emit_selected = [this](const QModelIndex& index) { emit image_selected(model_->get_score(index.row())); };
  connect(list, &QListView::clicked, this, emit_selected);
  connect(list, &QListView::activated, this, emit_selected);
}

Gallery::~Gallery() {
  workspace_.get_io_queue().discard(kGalleryTag);
}

void Gallery::update_from_selection() {
  const RunRecord* run = workspace_.get_selection().get_run();
  const QVariant current_hash = evaluation_combo_->currentData();
  const QSignalBlocker blocker(evaluation_combo_);
  evaluation_combo_->clear();
  for (const Evaluation& evaluation :
       run && run->kind == ModelKind::sam ? run->evaluations : std::vector<Evaluation>()) {
    evaluation_combo_->addItem(views::to_qstring(evaluation.data_name) + QString(" (%1)").arg(evaluation.sample_count),
                               views::to_qstring(evaluation.data_hash));
  }
  evaluation_combo_->setCurrentIndex(std::max(evaluation_combo_->findData(current_hash), 0));
  evaluation_combo_->setVisible(evaluation_combo_->count() > 1);
  setVisible(evaluation_combo_->count() > 0);
  load_scores();
}

void Gallery::load_scores() {
  workspace_.get_io_queue().discard(kGalleryTag);
  warning_label_->hide();
  if (evaluation_combo_->count() == 0) {
    model_->set_scores({});
    return;
  }
  const RunRecord& run = *workspace_.get_selection().get_run();
  workspace_.get_io_queue().post(
      kGalleryTag,
      [project_path = workspace_.get_project_path().toStdString(), id = run.id,
       evaluation = run.evaluations.at(evaluation_combo_->currentIndex())] {
        return load_gallery(Project::open(project_path), id, evaluation);
      },
      [this](const std::vector<ImageScore>& scores) { model_->set_scores(scores); },
      [this](const Failure& failure) {
        model_->set_scores({});
        warning_label_->setText(failure.message);
        warning_label_->show();
      });
}

}  // namespace espalier::gui
