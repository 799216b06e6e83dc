#include "app/gui/recipe/recipe_panel.h"

#include <QBoxLayout>
#include <QCheckBox>
#include <QComboBox>
#include <QFormLayout>
#include <QKeyEvent>
#include <QPlainTextEdit>
#include <QRegularExpression>
#include <QScopedValueRollback>
#include <QToolButton>
#include <cmath>

#include "app/gui/workspace/workspace.h"
#include "app/tasks/tasks.h"
#include "core/common/errors.h"
#include "core/config/runtime.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::gui {
namespace {

using views::format_size;

constexpr const char* kEstimateTag = "estimate";

QString format_approximate_duration(double seconds) {
  if (seconds < 90) return QString("%1 s").arg(5 * std::ceil(seconds / 5));
  if (seconds < 5400) return QString("%1 min").arg(qRound(seconds / 60));
  return QString("%1 h").arg(seconds / 3600, 0, 'f', 1);
}

QString format_estimate(const engine::RunEstimate& estimate) {
  QString text = QString("About %1, %2 of memory, %3 of disk. Exports %4 as %5.")
                     .arg(format_approximate_duration(estimate.seconds), format_size(estimate.memory_bytes),
                          format_size(estimate.disk_bytes), format_size(estimate.reference_bytes),
                          format_size(estimate.sizes.export_bytes));
  if (estimate.memory_bytes > estimate.free_memory_bytes) {
    text += " Only " + format_size(estimate.free_memory_bytes) + " of memory is free.";
  }
  return text;
}

constexpr int kMaxMaskBlock = 1 << 20;

QFormLayout* make_form(QScrollArea& scroll_area) {
  auto* content = new QWidget;
  auto* form = new QFormLayout(content);
  form->setContentsMargins(8, 2, 8, 2);
  form->setVerticalSpacing(3);
  scroll_area.setWidget(content);
  scroll_area.setWidgetResizable(true);
  scroll_area.setFrameShape(QFrame::NoFrame);
  return form;
}

std::unique_ptr<MethodFields> make_method_fields(QFormLayout& form, ModelKind kind) {
  if (kind == ModelKind::sam) return std::make_unique<SamFields>(form);
  return std::make_unique<LlmFields>(form);
}

constexpr int kFormLayoutIndex = 2;

/// Replaces the sparsity or bit widths that are still at the method's defaults with the runtime's defaults.
Recipe apply_runtime_defaults(Recipe recipe, ModelKind kind) {
  if (!recipe.runtime) return recipe;
  const Recipe defaults = apply_default_compression({.method = recipe.method}, kind);
  if (kind == ModelKind::sam) {
    recipe.quantization.reset();
    recipe.sam.activation_bits.reset();
  } else if (recipe.sparsity == defaults.sparsity && !recipe.quantization &&
             get_method_info(recipe.method).can_quantize) {
    recipe.sparsity.reset();
  }
  return apply_runtime_defaults(recipe);
}

QString get_validation_error(const Recipe& recipe, ModelKind kind) {
  try {
    validate_settings(recipe, kind);
  } catch (const InputError& error) {
    return error.what();
  }
  if (kind == ModelKind::sam && recipe.calibration.source.empty()) return "choose a directory of calibration images";
  return {};
}

}  // namespace

EstimateLabel::EstimateLabel(Workspace& workspace) : workspace_(workspace) {
  setObjectName("estimate");
  setTextFormat(Qt::PlainText);
  setWordWrap(true);
  setForegroundRole(QPalette::PlaceholderText);
  setToolTip(views::escape_tooltip(
      "Estimated from the model's shapes: run time including evaluation, peak device memory (VRAM on a GPU), project "
      "growth on disk, and the size of the runtime's export (the packed export if none is set). The time is "
      "approximate."));
  connect(&workspace.get_recipe_draft(), &RecipeDraft::changed, &lazy_refresh_, &views::LazyRefresh::request_refresh);
  connect(&workspace, &Workspace::model_changed, &lazy_refresh_, &views::LazyRefresh::request_refresh);
  connect(&workspace, &Workspace::device_detected, &lazy_refresh_, &views::LazyRefresh::request_refresh);
}

void EstimateLabel::update_estimate() {
  const LoadedModel& model = workspace_.get_model();
  if (model.name.isEmpty()) {
    estimate_queue_.discard(kEstimateTag);
    clear();
    return;
  }
  estimate_queue_.post(
      kEstimateTag,
      [name = model.name.toStdString(), recipe = workspace_.get_recipe_draft().value(),
       project_path = workspace_.get_project_path().toStdString(), device = workspace_.get_device().toStdString()] {
        return tasks::estimate_run(name, recipe, project_path, device, {});
      },
      [this](const engine::RunEstimate& estimate) { setText(format_estimate(estimate)); },
      [this](const Failure& failure) { setText("No estimate: " + failure.message); });
}

RecipeForm::RecipeForm(ModelKind kind, const QString& device)
    : kind_(kind),
      form_(make_form(*this)),
      method_fields_(make_method_fields(*form_, kind)),
      rule_fields_(*form_, kind),
      calibration_fields_(add_section("Calibration"), kind),
      evaluation_fields_(add_section("Evaluation"), kind) {
  add_advanced_section(device);
  for (const QLabel* label : findChildren<QLabel*>()) {
    if (label->buddy() && label->buddy()->objectName() != "device") connect_field(*label->buddy());
  }
}

QFormLayout& RecipeForm::add_section(const QString& title) {
  QLabel* heading = views::make_heading_label(title);
  heading->setContentsMargins(0, 3, 0, 0);
  form_->addRow(heading);
  return *form_;
}

void RecipeForm::add_advanced_section(const QString& device_name) {
  auto* section = new QWidget;
  auto* form = new QFormLayout(section);
  form->setContentsMargins({});
  form->setVerticalSpacing(form_->verticalSpacing());

  mask_block_->setRange(1, kMaxMaskBlock);
  auto* device = new ChoiceField("Automatic");
  device->get_line_edit()->setText(device_name);
  device->add_choice("Automatic", {});
  device->add_choice("CPU", "cpu");
  device->add_choice("GPU", "cuda");
  add_field(*form, "damping", "Damping", damping_,
            "Added to the diagonal of the Hessian, as a fraction of its mean, for numerical stability. It is "
            "increased automatically for layers that need more.");
  add_field(*form, "mask_block", "Mask block", mask_block_,
            "Number of columns for which SparseGPT selects an unstructured mask at a time.");
  form->setRowVisible(mask_block_, kind_ == ModelKind::language);
  add_field(*form, "device", "Device", device, "cpu, cuda or cuda:N. Automatic selects the GPU if one is available.");
  connect(device->get_line_edit(), &QLineEdit::editingFinished, this,
          [this, device] { emit device_selected(device->value()); });

  auto* toggle = new QToolButton;
  toggle->setObjectName("advanced");
  toggle->setText("Advanced");
  toggle->setToolButtonStyle(Qt::ToolButtonTextBesideIcon);
  toggle->setArrowType(Qt::RightArrow);
  toggle->setAutoRaise(true);
  form_->addRow(toggle);
  form_->addRow(section);
  section->hide();
  connect(toggle, &QToolButton::clicked, this, [this, toggle, section] {
    section->setVisible(section->isHidden());
    toggle->setArrowType(section->isHidden() ? Qt::RightArrow : Qt::DownArrow);
    widget()->resize(widget()->width(), form_->sizeHint().height());
    ensureWidgetVisible(section);
  });
}

void RecipeForm::connect_field(QWidget& field) {
  const auto emit_edited = [this, name = field.objectName()] {
    if (!is_updating_) emit edited(name);
  };
  // `activated` is emitted only for user input, and after `currentIndexChanged` has updated the dependent controls.
  if (auto* combo_box = qobject_cast<QComboBox*>(&field)) {
    connect(combo_box, &QComboBox::activated, this, emit_edited);
    if (combo_box->isEditable()) connect(combo_box->lineEdit(), &QLineEdit::textEdited, this, emit_edited);
  }
  if (auto* box = qobject_cast<QCheckBox*>(&field)) connect(box, &QCheckBox::clicked, this, emit_edited);
  if (auto* box = qobject_cast<QSpinBox*>(&field)) connect(box, &QSpinBox::valueChanged, this, emit_edited);
  if (auto* edit = qobject_cast<QPlainTextEdit*>(&field))
    connect(edit, &QPlainTextEdit::textChanged, this, emit_edited);
  QWidget* input = dynamic_cast<ChoiceField*>(&field) ? field.focusProxy() : &field;
  if (auto* edit = qobject_cast<QLineEdit*>(input)) connect(edit, &QLineEdit::textChanged, this, emit_edited);

  if (input->focusPolicy() == Qt::WheelFocus) input->setFocusPolicy(Qt::StrongFocus);
  input->installEventFilter(this);
}

bool RecipeForm::eventFilter(QObject* watched, QEvent* event) {
  const auto* control = qobject_cast<QWidget*>(watched);
  // Undo and redo apply to the whole recipe, regardless of which control has focus.
  const bool is_undo =
      event->type() == QEvent::ShortcutOverride && (static_cast<QKeyEvent*>(event)->matches(QKeySequence::Undo) ||
                                                    static_cast<QKeyEvent*>(event)->matches(QKeySequence::Redo));
  // Wheel events scroll the form instead of changing an unfocused control under the pointer.
  const bool is_unfocused_wheel =
      event->type() == QEvent::Wheel && watched != widget() && control && !control->hasFocus();
  if (!is_undo && !is_unfocused_wheel) return QScrollArea::eventFilter(watched, event);
  event->ignore();
  return true;
}

Recipe RecipeForm::get_recipe() const {
  Recipe recipe = base_recipe_;
  method_fields_->write_to_recipe(recipe);
  rule_fields_.write_to_recipe(recipe);
  calibration_fields_.write_to_recipe(recipe);
  evaluation_fields_.write_to_recipe(recipe);
  recipe.damping = parse_number(*damping_, "the damping");
  recipe.mask_block_size = mask_block_->value();
  return recipe;
}

void RecipeForm::set_recipe(const Recipe& recipe) {
  const QScopedValueRollback updating(is_updating_, true);
  base_recipe_ = recipe;
  method_fields_->load_from_recipe(recipe);
  rule_fields_.load_from_recipe(recipe);
  calibration_fields_.load_from_recipe(recipe);
  evaluation_fields_.load_from_recipe(recipe);
  set_number(*damping_, recipe.damping);
  mask_block_->setValue(recipe.mask_block_size);
}

RecipePanel::RecipePanel(Workspace& workspace)
    : workspace_(workspace), layout_(new QVBoxLayout(this)), estimate_label_(new EstimateLabel(workspace)) {
  model_name_->setObjectName("model_name");
  model_name_->setFont(views::make_heading_font());
  model_description_->setForegroundRole(QPalette::PlaceholderText);
  error_label_->setObjectName("recipe_problem");

  layout_->setContentsMargins(0, 2, 0, 0);
  layout_->setSpacing(2);
  for (QLabel* label : std::initializer_list<QLabel*>{model_name_, model_description_, estimate_label_}) {
    label->setContentsMargins(8, 0, 8, 0);
    layout_->addWidget(label);
  }
  layout_->addWidget(error_label_);

  connect(&workspace, &Workspace::model_changed, this, &RecipePanel::show_model);
  connect(&workspace.get_recipe_draft(), &RecipeDraft::changed, this, &RecipePanel::show_recipe);
  show_model();
}

void RecipePanel::show_model() {
  const LoadedModel& model = workspace_.get_model();
  // Abbreviate the commit hash; all 40 digits would leave no width for the name.
  static const QRegularExpression pinned_name("^(.+)@([0-9a-f]{7})[0-9a-f]{33}$");
  if (const QRegularExpressionMatch match = pinned_name.match(model.name); match.hasMatch()) {
    model_name_->show_text(match.captured(1));
    model_description_->show_text(model.description + ", commit " + match.captured(2));
  } else {
    model_name_->show_text(model.name.isEmpty() ? "No model is open" : model.name);
    model_description_->show_text(model.description);
  }
  if (!form_ || form_->get_kind() != model.kind) {
    delete form_;
    form_ = new RecipeForm(model.kind, workspace_.get_device());
    layout_->insertWidget(kFormLayoutIndex, form_, 1);
    connect(form_, &RecipeForm::edited, this, &RecipePanel::handle_edit);
    connect(form_, &RecipeForm::device_selected, &workspace_, &Workspace::set_device);
  }
  form_->set_has_experts(model.has_experts);
  show_recipe();
}

void RecipePanel::show_recipe() {
  if (is_editing_) return;
  form_->set_recipe(workspace_.get_recipe_draft().value());
  show_validation_error(get_validation_error(workspace_.get_recipe_draft().value(), form_->get_kind()));
}

void RecipePanel::handle_edit(const QString& field) {
  const QScopedValueRollback editing(is_editing_, true);
  try {
    Recipe recipe = form_->get_recipe();
    if (field == "target") {
      recipe = apply_runtime_defaults(recipe, form_->get_kind());
      form_->set_recipe(recipe);
    }
    workspace_.get_recipe_draft().merge_edit(recipe, "the change of " + QString(field).replace('_', ' '));
    show_validation_error(get_validation_error(recipe, form_->get_kind()));
  } catch (const InputError& error) {
    show_validation_error(error.what());
  }
}

void RecipePanel::show_validation_error(const QString& error_message) {
  error_label_->setText("Cannot run: " + error_message);
  error_label_->setHidden(error_message.isEmpty());
  estimate_label_->setVisible(error_message.isEmpty());
  emit validated();
}

}  // namespace espalier::gui
