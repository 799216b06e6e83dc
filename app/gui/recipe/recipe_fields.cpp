#include "app/gui/recipe/recipe_fields.h"

#include <QCheckBox>
#include <QComboBox>
#include <QFormLayout>
#include <QLineEdit>
#include <QPlainTextEdit>

#include "app/gui/common/dialogs.h"
#include "core/common/errors.h"
#include "core/config/recipe.h"
#include "core/config/runtime.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::gui {
namespace {

using views::to_qstring;

/// Adds an item and returns its line for the tooltip of `combo_box`.
QString add_combo_item(QComboBox& combo_box, std::string_view title, std::string_view summary, int value) {
  combo_box.addItem(to_qstring(title), value);
  combo_box.setItemData(combo_box.count() - 1, views::escape_tooltip(to_qstring(summary)), Qt::ToolTipRole);
  return to_qstring(title) + ": " + to_qstring(summary);
}

constexpr const char* kNone = "None";
constexpr const char* kAutomatic = "Automatic";
constexpr const char* kPerRow = "Per row";

QComboBox* make_editable_combo_box(const QStringList& items) {
  auto* combo_box = new QComboBox;
  combo_box->setEditable(true);
  combo_box->setInsertPolicy(QComboBox::NoInsert);
  combo_box->setCompleter(nullptr);
  combo_box->addItems(items);
  return combo_box;
}

bool has_text(const QComboBox& combo_box, const char* text) {
  return combo_box.currentText().trimmed().compare(QLatin1String(text), Qt::CaseInsensitive) == 0;
}

QString format_size_limit(std::optional<std::int64_t> bytes) {
  return bytes ? QString::number(static_cast<double>(*bytes) / 1e6, 'f', QLocale::FloatingPointShortest) + " MB" : "";
}

/// An item's text is a format's name, with this prefix if activations have that format too.
constexpr QLatin1String kW8a8Prefix("W8A8 ");

QString get_item_name(const WeightFormat* format) {
  return format != nullptr ? to_qstring(format->name) : QString();
}

const WeightFormat* get_selected_format(const QComboBox& combo_box) {
  return find_weight_format(combo_box.currentText().remove(kW8a8Prefix).toStdString());
}

QString format_sparsity(const Recipe& recipe) {
  return recipe.sparsity && !recipe.file_size_limit ? to_qstring(to_string(*recipe.sparsity)) : kNone;
}

QString format_group_size(std::optional<int> group_size) {
  if (!group_size) return kAutomatic;
  return *group_size == QuantScheme::kPerRow ? kPerRow : QString::number(*group_size);
}

std::optional<int> parse_group_size(const QComboBox& combo_box) {
  if (has_text(combo_box, kAutomatic) || has_text(combo_box, "")) return std::nullopt;
  if (has_text(combo_box, kPerRow)) return QuantScheme::kPerRow;
  bool is_valid = false;
  const int group_size = combo_box.currentText().toInt(&is_valid);
  if (!is_valid)
    throw InputError("the group size must be an integer, {} or {}; got \"{}\"", kPerRow, kAutomatic,
                     combo_box.currentText().toStdString());
  return group_size;
}

ChoiceField* make_text_source_field(const QString& placeholder) {
  auto* field = new ChoiceField(placeholder);
  field->add_choice(placeholder, {});
  field->add_choice("WikiText-2 (downloads)", "wikitext2");
  field->add_choice("C4 (downloads)", "c4");
  field->add_file_choice("Text, JSON or table file");
  field->add_directory_choice("Directory of files");
  return field;
}

ChoiceField* make_image_source_field(const QString& placeholder) {
  auto* field = new ChoiceField(placeholder);
  field->add_directory_choice("Image directory");
  return field;
}

ChoiceField* make_coco_field() {
  auto* field = new ChoiceField("None");
  field->add_choice("None", {});
  field->add_file_choice("COCO file");
  return field;
}

/// The row is shown only while `source` names a file or a directory.
QLineEdit* add_column_field(QFormLayout& form, const char* name, ChoiceField& source) {
  auto* column = new QLineEdit;
  column->setPlaceholderText("Automatic");
  add_field(
      form, name, "Column", column,
      "The table column or JSON key that contains the text. Automatic recognizes text, chats, instruction records "
      "and input_ids.");
  const auto update_row = [&form, &source, column] {
    const bool is_path = !source.value().isEmpty() && !is_public_dataset(source.value().toStdString());
    form.setRowVisible(column, is_path || !column->text().isEmpty());
  };
  QObject::connect(source.get_line_edit(), &QLineEdit::textChanged, column, update_row);
  QObject::connect(column, &QLineEdit::textChanged, column, update_row);
  update_row();
  return column;
}

void set_path(ChoiceField& field, const std::string& path) {
  field.get_line_edit()->setText(QString::fromStdString(path));
}

}  // namespace

MethodFields::MethodFields(QFormLayout& form, ModelKind kind)
    : kind_(kind), runtime_(new QComboBox), method_(new QComboBox) {
  QStringList tooltip_lines{
      "The inference runtime. It sets the defaults, and rejects a recipe whose export it cannot load."};
  runtime_->addItem("None");
  for (const Runtime runtime : get_runtimes(kind)) {
    tooltip_lines.append(
        add_combo_item(*runtime_, to_string(runtime), get_runtime_summary(runtime), static_cast<int>(runtime)));
  }
  add_field(form, "target", "Runtime", runtime_, tooltip_lines.join('\n'));

  tooltip_lines.clear();
  for (const MethodInfo& entry : get_methods(kind)) {
    tooltip_lines.append(add_combo_item(*method_, entry.display_name, entry.summary, static_cast<int>(entry.method)));
  }
  add_field(form, "method", "Method", method_, tooltip_lines.join('\n'));
}

const MethodInfo& MethodFields::get_method() const {
  return get_methods(kind_)[method_->currentIndex()];
}

bool MethodFields::has_runtime() const {
  return runtime_->currentIndex() > 0;
}

void MethodFields::write_to_recipe(Recipe& recipe) const {
  recipe.method = get_method().method;
  recipe.runtime.reset();
  if (has_runtime()) recipe.runtime = static_cast<Runtime>(runtime_->currentData().toInt());
}

void MethodFields::load_from_recipe(const Recipe& recipe) {
  method_->setCurrentIndex(std::max(0, method_->findData(static_cast<int>(recipe.method))));
  runtime_->setCurrentIndex(recipe.runtime ? std::max(0, runtime_->findData(static_cast<int>(*recipe.runtime))) : 0);
}

LlmFields::LlmFields(QFormLayout& form)
    : MethodFields(form, ModelKind::language),
      form_(form),
      sparsity_(make_editable_combo_box({kNone, "30%", "40%", "50%", "60%", "70%", "2:4", "4:8"})),
      expert_sparsity_(make_editable_combo_box({kNone, "12.5%", "25%", "50%"})),
      size_(new QLineEdit),
      bits_(new QComboBox),
      format_(new QComboBox),
      embedding_format_(new QComboBox),
      group_size_(make_editable_combo_box({kAutomatic, kPerRow, "32", "64", "128"})),
      symmetric_(new QCheckBox("Symmetric")) {
  bits_->addItem("Unchanged");
  bits_->addItem(kAutomatic, QuantScheme::kAutoBits);
  size_->setPlaceholderText("No limit");
  add_format_items();
  for (int bits = QuantScheme::kMaxBits; bits >= QuantScheme::kMinBits; --bits)
    bits_->addItem(QString::number(bits), bits);

  add_field(
      form, "size_limit", "Size", size_,
      "The largest export size, such as 150 MB or 6 GB. With automatic bits, each layer gets the format that is best "
      "for this size. Without a runtime or automatic bits, the model is pruned until its packed export fits.");
  add_field(form, "sparsity", "Sparsity", sparsity_,
            "The fraction of each layer's weights to prune, such as 50%, or a pattern N:M that prunes N of every M "
            "weights in a row. NVIDIA's sparse tensor cores require 2:4.");
  add_field(form, "expert_sparsity", "Remove experts", expert_sparsity_,
            "The fraction of each block's experts to remove, starting from the lowest saliency. Unlike pruned weights, "
            "removed experts shrink the export in every runtime.");
  add_field(form, "bits", "Bits", bits_,
            "Quantizes each unpruned weight to this bit width. Automatic selects it per layer, to meet the size.");
  add_field(
      form, "weight_format", "Format", format_,
      "A weight format instead of bits: a GGUF type for llama.cpp, or FP4, FP8 or W8A8 for transformers and vLLM.");
  add_field(form, "embedding_format", "Embedding", embedding_format_,
            "The weight format of the embedding and lm_head. Automatic bits also select it. Otherwise, Automatic is "
            "q8_0 for llama.cpp, and unquantized elsewhere.");
  add_field(form, "group_size", "Group size", group_size_,
            "Number of weights in a row that share one scale. Smaller groups are more accurate but increase the file "
            "size. Automatic selects the largest of 128, 64 and 32 that divides every layer's input features.");
  add_field(form, "symmetric", {}, symmetric_,
            "Uses a quantization range centered on zero. Some runtimes require it; it is slightly less accurate.");

  QObject::connect(&get_method_combo_box(), &QComboBox::currentIndexChanged, bits_, [this] { update_for_method(); });
  QObject::connect(bits_, &QComboBox::currentIndexChanged, bits_, [this] { update_controls(); });
  QObject::connect(size_, &QLineEdit::textEdited, bits_, [this] { update_for_size(); });
  QObject::connect(format_, &QComboBox::currentIndexChanged, bits_, [this] { update_for_format(); });
  for (const QComboBox* combo_box : {sparsity_, bits_}) {
    QObject::connect(combo_box, &QComboBox::activated, bits_, [this] { save_user_choices(); });
  }
  QObject::connect(sparsity_->lineEdit(), &QLineEdit::textEdited, bits_, [this] { save_user_choices(); });
}

void LlmFields::add_format_items() {
  format_->addItem("From the bits");
  embedding_format_->addItem(kAutomatic);
  for (const WeightFormat& format : get_weight_formats()) {
    if (!format.is_integer()) format_->addItem(get_item_name(&format));
    embedding_format_->addItem(get_item_name(&format));
  }
  for (const char* name : {"int8", "fp8"}) format_->addItem(kW8a8Prefix + QLatin1String(name));
}

bool LlmFields::has_size() const {
  return !size_->text().trimmed().isEmpty();
}

void LlmFields::update_for_size() {
  const bool can_allocate = get_method().can_quantize && format_->currentIndex() == 0;
  if (has_size() && can_allocate && (has_runtime() || !get_method().can_prune)) {
    bits_->setCurrentIndex(bits_->findData(QuantScheme::kAutoBits));
  } else if (!has_size() && bits_->currentData() == QuantScheme::kAutoBits) {
    bits_->setCurrentIndex(bits_->findData(QuantScheme{}.bits));
  }
  update_controls();
}

void LlmFields::update_for_format() {
  if (const WeightFormat* format = get_selected_format(*format_))
    bits_->setCurrentIndex(bits_->findData(format->code_bits));
  update_controls();
}

void LlmFields::save_user_choices() {
  saved_sparsity_ = sparsity_->currentText();
  saved_bits_index_ = bits_->currentIndex();
}

bool LlmFields::has_sparsity() const {
  return !has_text(*sparsity_, kNone) && !has_text(*sparsity_, "");
}

bool LlmFields::has_bits() const {
  return bits_->currentData().isValid();
}

void LlmFields::update_for_method() {
  sparsity_->setCurrentText(get_method().can_prune ? saved_sparsity_ : kNone);
  bits_->setCurrentIndex(get_method().can_quantize ? saved_bits_index_ : 0);
  if (!get_method().can_quantize) {
    for (QComboBox* combo_box : {format_, embedding_format_}) combo_box->setCurrentIndex(0);
  }
  update_for_format();
  if (has_size()) return update_for_size();
  // Apply a default only to a setting that the method requires.
  if (!has_sparsity() && (!has_bits() || get_method().method == Method::sparsegpt)) {
    const Recipe defaults = apply_default_compression({.method = get_method().method});
    sparsity_->setCurrentText(format_sparsity(defaults));
    if (defaults.quantization) bits_->setCurrentIndex(bits_->findData(defaults.quantization->bits));
  }
  update_controls();
}

void LlmFields::update_controls() {
  const bool has_format = format_->currentIndex() > 0;
  sparsity_->setEnabled(get_method().can_prune && !has_size());
  bits_->setEnabled(get_method().can_quantize && !has_format);
  form_.setRowVisible(format_, get_method().can_quantize && bits_->currentData() != QuantScheme::kAutoBits);
  form_.setRowVisible(embedding_format_, has_bits() || embedding_format_->currentIndex() > 0);
  form_.setRowVisible(group_size_, has_bits() && !has_format);
  form_.setRowVisible(symmetric_, has_bits() && !has_format);
  form_.setRowVisible(expert_sparsity_, has_experts_ || has_expert_sparsity());
}

bool LlmFields::has_expert_sparsity() const {
  return !has_text(*expert_sparsity_, kNone) && !has_text(*expert_sparsity_, "");
}

void LlmFields::set_has_experts(bool has_experts) {
  has_experts_ = has_experts;
  update_controls();
}

void LlmFields::write_to_recipe(Recipe& recipe) const {
  MethodFields::write_to_recipe(recipe);
  recipe.sparsity.reset();
  recipe.file_size_limit.reset();
  recipe.quantization.reset();
  const QString sparsity = sparsity_->currentText().trimmed();
  if (has_size()) {
    recipe.file_size_limit = parse_file_size(size_->text().trimmed().toStdString());
  } else if (has_sparsity()) {
    recipe.sparsity = parse_sparsity(sparsity.toStdString());
  }
  recipe.expert_sparsity.reset();
  if (has_expert_sparsity())
    recipe.expert_sparsity = parse_expert_sparsity(expert_sparsity_->currentText().trimmed().toStdString());
  recipe.weight_format = get_selected_format(*format_);
  recipe.activation_format = format_->currentText().startsWith(kW8a8Prefix) ? recipe.weight_format : nullptr;
  recipe.embedding_format = get_selected_format(*embedding_format_);
  if (recipe.weight_format != nullptr) {
    recipe.quantization = QuantScheme{recipe.weight_format->code_bits};
  } else if (has_bits()) {
    recipe.quantization = QuantScheme{.bits = bits_->currentData().toInt(),
                                      .group_size = parse_group_size(*group_size_),
                                      .symmetric = symmetric_->isChecked()};
  }
}

void LlmFields::load_from_recipe(const Recipe& recipe) {
  const QuantScheme scheme = recipe.quantization.value_or(QuantScheme{});
  MethodFields::load_from_recipe(recipe);
  sparsity_->setCurrentText(format_sparsity(recipe));
  expert_sparsity_->setCurrentText(
      recipe.expert_sparsity ? format_sparsity({.sparsity = Sparsity{*recipe.expert_sparsity}}) : kNone);
  bits_->setCurrentIndex(recipe.quantization ? bits_->findData(scheme.bits) : 0);

  size_->setText(format_size_limit(recipe.file_size_limit));
  const QString format_name = recipe.activation_format != nullptr
                                  ? kW8a8Prefix + get_item_name(recipe.activation_format)
                                  : get_item_name(recipe.weight_format);
  format_->setCurrentIndex(std::max(0, format_->findText(format_name)));
  update_for_format();
  embedding_format_->setCurrentIndex(std::max(0, embedding_format_->findText(get_item_name(recipe.embedding_format))));
  group_size_->setCurrentText(format_group_size(scheme.group_size));
  symmetric_->setChecked(scheme.symmetric);
  save_user_choices();
  update_controls();
}

SamFields::SamFields(QFormLayout& form)
    : MethodFields(form, ModelKind::sam),
      form_(form),
      bits_(new QComboBox),
      activation_bits_(new QComboBox),
      static_scales_(new QCheckBox("Static scales")),
      agq_(new QCheckBox("Log softmax (AGQ)")),
      big_(new QCheckBox("Fold keys (BIG)")),
      peak_height_(new QLineEdit),
      peak_distance_(new QSpinBox),
      steps_(new OptionalSpinBox(1, "Automatic")) {
  activation_bits_->addItem("Same as weights");
  activation_bits_->addItem("Float", LayerRule::kUnquantizedBits);
  for (int bits = QuantScheme::kMaxBits; bits >= SamSettings::kMinBits; --bits) {
    for (QComboBox* combo_box : {bits_, activation_bits_}) combo_box->addItem(QString("%1 bits").arg(bits), bits);
  }
  peak_distance_->setRange(1, SamSettings::kDensitySteps);

  add_field(form, "bits", "Weights", bits_, "Quantizes weights to this bit width, with one scale per output channel.");
  add_field(form, "activation_bits", "Activations", activation_bits_,
            "Quantizes each layer's input, and the tensors inside each attention module, to this bit width.");
  add_field(
      form, "static_scales", {}, static_scales_,
      "Fixes activation scales at calibration, as most runtimes require. Otherwise scales are dynamic, per token.");
  add_field(form, "agq", {}, agq_,
            "Adaptive granularity quantization: a logarithmic post-softmax quantizer, whose base is searched per "
            "attention module.");
  add_field(form, "big", {}, big_,
            "Bimodal integration: if an attention module's key distribution is bimodal, flips the signs of the same "
            "key and query channels to make it unimodal.");
  add_field(
      form, "peak_height", "Peak height", peak_height_,
      "Minimum peak height for BIG, as a fraction of the sum of the key density. Also adjustable in the Keys tab.");
  add_field(form, "peak_distance", "Peak gap", peak_distance_,
            "Minimum distance between peaks for BIG, in sample points of the key density. Also adjustable in the "
            "Keys tab.");
  add_field(form, "steps", "Steps", steps_,
            "Gradient descent steps per reconstructed sublayer. Automatic is 20,000 on a GPU and 200 on the CPU.");
  QObject::connect(&get_method_combo_box(), &QComboBox::currentIndexChanged, bits_, [this] { update_for_method(); });
  update_for_method();
}

void SamFields::update_for_method() {
  const Method selected_method = get_method().method;
  const bool is_ptq4sam = selected_method == Method::ptq4sam_s || selected_method == Method::ptq4sam_l;
  form_.setRowVisible(static_scales_, selected_method == Method::refined);
  form_.setRowVisible(agq_, is_ptq4sam || selected_method == Method::refined);
  form_.setRowVisible(big_, is_ptq4sam);
  form_.setRowVisible(peak_height_, is_ptq4sam);
  form_.setRowVisible(peak_distance_, is_ptq4sam);
  form_.setRowVisible(steps_, get_method_info(selected_method).is_gradient_based);
}

void SamFields::write_to_recipe(Recipe& recipe) const {
  MethodFields::write_to_recipe(recipe);
  if (!recipe.quantization) recipe.quantization.emplace();
  recipe.quantization->bits = bits_->currentData().toInt();
  SamSettings& settings = recipe.sam;
  settings.activation_bits.reset();
  if (activation_bits_->currentIndex() > 0) settings.activation_bits = activation_bits_->currentData().toInt();
  settings.static_scales = static_scales_->isChecked();
  settings.use_agq = agq_->isChecked();
  settings.use_big = big_->isChecked();
  settings.peak_height = parse_number(*peak_height_, "the peak height");
  settings.peak_distance = peak_distance_->value();
  settings.step_count = get_method_info(recipe.method).is_gradient_based ? steps_->get_count() : std::nullopt;
}

void SamFields::load_from_recipe(const Recipe& recipe) {
  MethodFields::load_from_recipe(recipe);
  const SamSettings& settings = recipe.sam;
  bits_->setCurrentIndex(bits_->findData(recipe.quantization.value_or(QuantScheme{}).bits));
  activation_bits_->setCurrentIndex(settings.activation_bits ? activation_bits_->findData(*settings.activation_bits)
                                                             : 0);
  static_scales_->setChecked(settings.static_scales);
  agq_->setChecked(settings.use_agq);
  big_->setChecked(settings.use_big);
  set_number(*peak_height_, settings.peak_height);
  peak_distance_->setValue(settings.peak_distance);
  steps_->set_count(settings.step_count);
}

RuleFields::RuleFields(QFormLayout& form, ModelKind kind)
    : rules_(new QPlainTextEdit), absorb_(new QCheckBox("Keep overall sparsity")) {
  const bool is_sam = kind == ModelKind::sam;
  rules_->setPlaceholderText(is_sam ? "lin2=8bits,a8" : "down_proj=30%,8bits");
  rules_->setTabChangesFocus(true);
  rules_->setFixedHeight(rules_->fontMetrics().lineSpacing() * 3);
  rules_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Fixed);
  add_field(
      form, "layer_rules", "Layer rules", rules_,
      QString("One rule per line: a layer name pattern, then skip or the layers' %1. Later lines take precedence.")
          .arg(is_sam
                   ? "bits for weights and activations. For example, neck.*=skip or mask_decoder.*=8bits,a8"
                   : "sparsity, and bits or format. For example, layers.0.*=skip, down_proj=30%,8bits or v_proj=q6_k"));
  add_field(form, "absorb", {}, absorb_,
            "Adjusts the sparsity of the other layers so that the whole model has the sparsity above (--absorb).");

  form.setRowVisible(absorb_, false);
  QObject::connect(rules_, &QPlainTextEdit::textChanged, absorb_, [&form, is_sam, rules = rules_, absorb = absorb_] {
    form.setRowVisible(absorb, !is_sam && !rules->toPlainText().trimmed().isEmpty());
  });
}

void RuleFields::write_to_recipe(Recipe& recipe) const {
  recipe.layer_rules.clear();
  for (const QString& line : rules_->toPlainText().split('\n')) {
    if (!line.trimmed().isEmpty()) recipe.layer_rules.push_back(parse_layer_rule(line.trimmed().toStdString()));
  }
  recipe.compensate_layer_rules = absorb_->isChecked() && !recipe.layer_rules.empty();
}

void RuleFields::load_from_recipe(const Recipe& recipe) {
  QStringList lines;
  for (const LayerRule& rule : recipe.layer_rules) lines.append(views::to_qstring(to_string(rule)));
  rules_->setPlainText(lines.join('\n'));
  absorb_->setChecked(recipe.compensate_layer_rules);
}

CalibrationFields::CalibrationFields(QFormLayout& form, ModelKind kind)
    : source_(kind == ModelKind::sam ? make_image_source_field("Choose a directory")
                                     : make_text_source_field("Generated by the model")) {
  if (kind == ModelKind::sam) {
    add_field(form, "calibration_source", "Images", source_,
              "A directory of images representative of the model's inputs. No labels are required.");
    add_field(form, "calibration_samples", "Samples", sample_count_, "Number of calibration images.");
  } else {
    sequence_length_ = new OptionalSpinBox(2, "Automatic");
    add_field(form, "calibration_source", "Text", source_,
              "Calibration data: a file, a directory, wikitext2 or c4. If empty, the model generates it, as chats if "
              "it has a chat template; a model that is too large for generation uses c4.");
    column_ = add_column_field(form, "calibration_column", *source_);
    add_field(form, "calibration_samples", "Samples", sample_count_,
              "Number of calibration sequences. Automatic is 128 on a GPU and 32 on the CPU.");
    add_field(form, "calibration_length", "Seq. length", sequence_length_,
              "Sequence length in tokens. Automatic is 2048 on a GPU and 512 on the CPU, capped at the model's context "
              "length.");
  }
  add_field(form, "seed", "Seed", seed_, "Random seed for sampling. The same seed selects the same samples.");
}

void CalibrationFields::write_to_recipe(Recipe& recipe) const {
  bool is_valid = false;
  const std::uint64_t seed = seed_->text().toULongLong(&is_valid);
  if (!is_valid) throw InputError("the seed must be a non-negative integer; got \"{}\"", seed_->text().toStdString());
  recipe.calibration = {.source = source_->value().toStdString(),
                        .sample_count = sample_count_->get_count(),
                        .sequence_length = sequence_length_ ? sequence_length_->get_count() : std::nullopt,
                        .seed = seed,
                        .column = column_ ? column_->text().toStdString() : ""};
}

void CalibrationFields::load_from_recipe(const Recipe& recipe) const {
  set_path(*source_, recipe.calibration.source);
  sample_count_->set_count(recipe.calibration.sample_count);
  if (sequence_length_) sequence_length_->set_count(recipe.calibration.sequence_length);
  if (column_) column_->setText(QString::fromStdString(recipe.calibration.column));
  seed_->setText(QString::number(recipe.calibration.seed));
}

EvaluationFields::EvaluationFields(QFormLayout& form, ModelKind kind)
    : source_(kind == ModelKind::sam ? make_image_source_field("Held-out split")
                                     : make_text_source_field("Automatic")) {
  if (kind == ModelKind::sam) {
    annotations_ = make_coco_field();
    detections_ = make_coco_field();
    add_field(form, "evaluation_source", "Images", source_,
              "The images on which the quantized and reference masks are compared. If empty, a held-out split of the "
              "calibration directory is used.");
    add_field(form, "evaluation_count", "Count", count_, "Evaluates only the first N images. 0 skips evaluation.");
    add_field(form, "annotations", "Annotations", annotations_,
              "COCO annotations of the images. They provide the prompts, and add IoU against the ground-truth masks "
              "and mask AP.");
    add_field(form, "detections", "Detections", detections_,
              "A detector's COCO results, whose boxes become the prompts.");
    return;
  }
  sequence_length_ = new OptionalSpinBox(2, "Automatic");
  add_field(form, "evaluation_source", "Text", source_,
            "The text on which the compressed and reference models are evaluated: a file, a directory, wikitext2 or "
            "c4. If empty, a new run uses a held-out split of its calibration text, if one was given. Otherwise the "
            "model-generated sample text is used.");
  column_ = add_column_field(form, "evaluation_column", *source_);
  add_field(form, "evaluation_count", "Sequences", count_, "Evaluates only the first N sequences. 0 skips evaluation.");
  add_field(form, "evaluation_length", "Seq. length", sequence_length_,
            "Sequence length in tokens. Automatic is the calibration sequence length. Perplexities are comparable only "
            "at equal lengths.");
}

void EvaluationFields::write_to_recipe(Recipe& recipe) const {
  recipe.evaluation = {.source = source_->value().toStdString(),
                       .sample_count = count_->get_count(),
                       .sequence_length = sequence_length_ ? sequence_length_->get_count() : std::nullopt,
                       .column = column_ ? column_->text().toStdString() : ""};
  if (!annotations_) return;
  recipe.sam.annotations_path = annotations_->value().toStdString();
  recipe.sam.detections_path = detections_->value().toStdString();
}

void EvaluationFields::load_from_recipe(const Recipe& recipe) const {
  set_path(*source_, recipe.evaluation.source);
  count_->set_count(recipe.evaluation.sample_count);
  if (sequence_length_) sequence_length_->set_count(recipe.evaluation.sequence_length);
  if (column_) column_->setText(QString::fromStdString(recipe.evaluation.column));
  if (!annotations_) return;
  set_path(*annotations_, recipe.sam.annotations_path);
  set_path(*detections_, recipe.sam.detections_path);
}

}  // namespace espalier::gui
