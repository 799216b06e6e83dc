#pragma once

#include <QLabel>
#include <QScrollArea>
#include <QWidget>
#include <memory>

#include "app/gui/recipe/recipe_fields.h"
#include "app/gui/workspace/job_runner.h"
#include "views/common/widgets.h"

class QVBoxLayout;

namespace espalier::gui {

class Workspace;

/// Shows the estimated time, memory, disk usage and export size of the workspace's recipe.
class EstimateLabel : public QLabel {
 public:
  explicit EstimateLabel(Workspace& workspace);

 private:
  void update_estimate();

  Workspace& workspace_;
  views::LazyRefresh lazy_refresh_{*this, [this] { update_estimate(); }};
  WorkQueue estimate_queue_;  ///< Dedicated, because the first estimate loads the tokenizer and initializes the device.
};

/// All recipe controls for one model kind, and the device selector.
class RecipeForm : public QScrollArea {
  Q_OBJECT

 public:
  RecipeForm(ModelKind kind, const QString& device);

  ModelKind get_kind() const { return kind_; }
  /// Throws InputError if a field cannot be parsed. Does not validate the recipe.
  Recipe get_recipe() const;
  void set_recipe(const Recipe& recipe);
  void set_has_experts(bool has_experts) { method_fields_->set_has_experts(has_experts); }

 signals:
  /// Emitted only for user edits. `field` is the control's object name.
  void edited(const QString& field);
  void device_selected(const QString& device);

 protected:
  bool eventFilter(QObject* watched, QEvent* event) override;

 private:
  QFormLayout& add_section(const QString& title);
  void add_advanced_section(const QString& device);
  void connect_field(QWidget& field);

  ModelKind kind_;
  QFormLayout* form_;
  std::unique_ptr<MethodFields> method_fields_;
  RuleFields rule_fields_;
  CalibrationFields calibration_fields_;
  EvaluationFields evaluation_fields_;
  QLineEdit* damping_ = new QLineEdit;
  QSpinBox* mask_block_ = new QSpinBox;
  Recipe base_recipe_;  ///< Supplies the settings that have no control for this model kind.
  bool is_updating_ = false;
};

class EstimateLabel;
class RecipeForm;

/// Shows the open model, the recipe form, and either the cost estimate or the validation error.
class RecipePanel : public QWidget {
  Q_OBJECT

 public:
  explicit RecipePanel(Workspace& workspace);

  /// False while a parse or validation error is shown.
  bool is_valid() const { return error_label_->isHidden(); }

 signals:
  void validated();

 private:
  void show_model();
  void show_recipe();
  void handle_edit(const QString& field);
  void show_validation_error(const QString& error_message);

  Workspace& workspace_;
  QVBoxLayout* layout_;
  RecipeForm* form_ = nullptr;
  views::ElidedLabel* model_name_ = new views::ElidedLabel;
  views::ElidedLabel* model_description_ = new views::ElidedLabel;
  QLabel* error_label_ = views::make_warning_label();
  EstimateLabel* estimate_label_;
  bool is_editing_ = false;
};

}  // namespace espalier::gui
