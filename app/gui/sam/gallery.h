#pragma once

#include <QAbstractListModel>
#include <QIcon>
#include <QWidget>
#include <map>
#include <vector>

#include "app/gui/workspace/job_runner.h"
#include "core/project/sam_statistics.h"
#include "views/sam/mask_renderer.h"

class QComboBox;
class QLabel;

namespace espalier::gui {

/// The images of an evaluation, in ascending order of IoU. Thumbnails are rendered lazily.
class GalleryModel : public QAbstractListModel {
 public:
  static constexpr QSize kThumbnailSize{168, 104};

  explicit GalleryModel(QObject* parent);

  /// Omits images without prompts.
  void set_scores(std::vector<ImageScore> scores);
  const ImageScore& get_score(int row) const { return scores_.at(row); }

  int rowCount(const QModelIndex& parent = {}) const override;
  QVariant data(const QModelIndex& index, int role) const override;

 private:
  struct Thumbnail {
    QIcon icon;
    QString error_message;
  };

  /// Returns a transparent placeholder until the thumbnail is rendered.
  const Thumbnail& get_thumbnail(int row);

  std::vector<ImageScore> scores_;
  std::map<int, Thumbnail> thumbnails_;
  WorkQueue queue_;
};

views::MaskPair decode_stored_masks(const ImageScore& score);
/// Throws InputError if the file at `score.path` is missing or its dimensions differ from those in `score`.
Image load_evaluated_image(const ImageScore& score);

class GalleryModel;
class Workspace;

/// Shows the images of one evaluation of the selected run.
class Gallery : public QWidget {
  Q_OBJECT

 public:
  explicit Gallery(Workspace& workspace);
  ~Gallery() override;

  /// Lists the selected run's evaluations. Hides the gallery if there are none.
  void update_from_selection();

 signals:
  void image_selected(const espalier::ImageScore& score);

 private:
  void load_scores();

  Workspace& workspace_;
  GalleryModel* model_;
  QComboBox* evaluation_combo_;
  QLabel* warning_label_;
};

}  // namespace espalier::gui
