#pragma once

#include <QString>

#include "app/gui/common/dialogs.h"
#include "core/config/recipe.h"

class QCheckBox;
class QComboBox;
class QFormLayout;
class QLineEdit;
class QPlainTextEdit;
class QSpinBox;

namespace espalier::gui {

class OptionalSpinBox;

/// Form rows for the runtime and compression method of one model kind. The form's widget owns the controls.
class MethodFields {
 public:
  MethodFields(QFormLayout& form, ModelKind kind);
  MethodFields(const MethodFields&) = delete;
  MethodFields& operator=(const MethodFields&) = delete;
  virtual ~MethodFields() = default;

  /// Throws InputError if a field cannot be parsed.
  virtual void write_to_recipe(Recipe& recipe) const;
  virtual void load_from_recipe(const Recipe& recipe);
  /// Shows the fields that apply only to a mixture-of-experts model.
  virtual void set_has_experts(bool /*has_experts*/) {}

 protected:
  const MethodInfo& get_method() const;
  bool has_runtime() const;
  QComboBox& get_method_combo_box() const { return *method_; }

 private:
  ModelKind kind_;
  QComboBox* runtime_;
  QComboBox* method_;
};

class LlmFields : public MethodFields {
 public:
  explicit LlmFields(QFormLayout& form);

  void write_to_recipe(Recipe& recipe) const override;
  void load_from_recipe(const Recipe& recipe) override;

  void set_has_experts(bool has_experts) override;

 private:
  bool has_sparsity() const;
  bool has_expert_sparsity() const;
  bool has_bits() const;
  bool has_size() const;
  void add_format_items();
  void update_for_size();
  void update_for_format();
  void save_user_choices();
  void update_for_method();
  void update_controls();

  QFormLayout& form_;
  QComboBox* sparsity_;
  QComboBox* expert_sparsity_;
  QLineEdit* size_;
  QComboBox* bits_;
  QComboBox* format_;
  QComboBox* embedding_format_;
  QComboBox* group_size_;
  QCheckBox* symmetric_;
  /// The user's last values, restored when a method that supports them is selected.
  QString saved_sparsity_;
  int saved_bits_index_ = 0;
  bool has_experts_ = false;
};

class SamFields : public MethodFields {
 public:
  explicit SamFields(QFormLayout& form);

  void write_to_recipe(Recipe& recipe) const override;
  void load_from_recipe(const Recipe& recipe) override;

 private:
  void update_for_method();

  QFormLayout& form_;
  QComboBox* bits_;
  QComboBox* activation_bits_;
  QCheckBox* static_scales_;
  QCheckBox* agq_;
  QCheckBox* big_;
  QLineEdit* peak_height_;
  QSpinBox* peak_distance_;
  OptionalSpinBox* steps_;
};

/// Form rows for layer rules, which skip layers or override their settings. The form's widget owns the controls.
class RuleFields {
 public:
  RuleFields(QFormLayout& form, ModelKind kind);

  /// Throws InputError if a line cannot be parsed.
  void write_to_recipe(Recipe& recipe) const;
  void load_from_recipe(const Recipe& recipe);

 private:
  QPlainTextEdit* rules_;
  QCheckBox* absorb_;
};

// Form rows for the calibration and evaluation data: source and sample count. The form's widget owns the controls.

class CalibrationFields {
 public:
  CalibrationFields(QFormLayout& form, ModelKind kind);

  /// Throws InputError if the seed is not a non-negative integer.
  void write_to_recipe(Recipe& recipe) const;
  void load_from_recipe(const Recipe& recipe) const;

 private:
  ChoiceField* source_;
  OptionalSpinBox* sample_count_ = new OptionalSpinBox(1, "Automatic");
  OptionalSpinBox* sequence_length_ = nullptr;
  QLineEdit* seed_ = new QLineEdit;
  QLineEdit* column_ = nullptr;  ///< Language models only.
};

class EvaluationFields {
 public:
  EvaluationFields(QFormLayout& form, ModelKind kind);

  void write_to_recipe(Recipe& recipe) const;
  void load_from_recipe(const Recipe& recipe) const;

 private:
  ChoiceField* source_;
  OptionalSpinBox* count_ = new OptionalSpinBox(0, "All");
  OptionalSpinBox* sequence_length_ = nullptr;  ///< Language models only.
  QLineEdit* column_ = nullptr;
  ChoiceField* annotations_ = nullptr;  ///< Segment Anything only, as is `detections_`.
  ChoiceField* detections_ = nullptr;
};

}  // namespace espalier::gui
