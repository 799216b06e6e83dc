#include "app/gui/common/dialogs.h"

#include <QDialogButtonBox>
#include <QDir>
#include <QFileDialog>
#include <QFormLayout>
#include <QLabel>
#include <QLineEdit>
#include <QMenu>
#include <QMessageBox>
#include <QPushButton>
#include <QRegularExpression>
#include <QToolButton>

#include "app/gui/common/paths.h"
#include "core/api/engine.h"
#include "core/common/errors.h"
#include "views/common/widgets.h"

namespace espalier::gui {
namespace {

constexpr int kMaxCount = 9'999'999;

constexpr int kDialogWidth = 560;

QFileDialog* make_file_dialog(QWidget* parent, const QString& title, const QString& filter) {
  const QStringList recent_paths = get_recent_projects();
  const QString directory = recent_paths.isEmpty() ? get_documents_directory() : QFileInfo(recent_paths.front()).path();
  auto* dialog = new QFileDialog(parent, title, directory, filter);
  dialog->setAttribute(Qt::WA_DeleteOnClose);
  return dialog;
}

/// Opens `dialog` from the event loop, so the caller can still set options; native dialogs read them only on opening.
QFileDialog& open_deferred(QFileDialog* dialog) {
  QMetaObject::invokeMethod(dialog, [dialog] { dialog->open(); }, Qt::QueuedConnection);
  return *dialog;
}

QMessageBox* make_message_box(QWidget* parent, QMessageBox::Icon icon, const QString& text) {
  auto* box = new QMessageBox(parent);
  box->setAttribute(Qt::WA_DeleteOnClose);
  box->setWindowTitle("Espalier");
  box->setIcon(icon);
  box->setTextFormat(Qt::PlainText);
  box->setTextInteractionFlags(Qt::TextSelectableByMouse);
  box->setText(text);
  return box;
}

}  // namespace

OptionalSpinBox::OptionalSpinBox(int min_value, const QString& unset_text) {
  setRange(min_value - 1, kMaxCount);
  setSpecialValueText(unset_text);
  setValue(minimum());
}

std::optional<int> OptionalSpinBox::get_count() const {
  return value() == minimum() ? std::nullopt : std::optional(value());
}

void OptionalSpinBox::set_count(std::optional<int> count) {
  setValue(count.value_or(minimum()));
}

ChoiceField::ChoiceField(const QString& placeholder) : line_edit_(new QLineEdit), menu_(new QMenu(this)) {
  line_edit_->setPlaceholderText(placeholder);
  setFocusProxy(line_edit_);
  auto* button = new QToolButton;
  button->setText("…");
  button->setAccessibleName("Choose");
  button->setMenu(menu_);
  button->setPopupMode(QToolButton::InstantPopup);

  auto* layout = new QHBoxLayout(this);
  layout->setContentsMargins({});
  layout->setSpacing(2);
  layout->addWidget(line_edit_);
  layout->addWidget(button);
}

void ChoiceField::add_choice(const QString& title, const QString& value) {
  menu_->addAction(title, this, [this, value] { commit_value(value); });
}

void ChoiceField::add_file_choice(const QString& title) {
  menu_->addAction(title + "…", this, [this, title] {
    show_open_file_dialog(this, title, {}, [this](const QString& file) { commit_value(file); });
  });
}

void ChoiceField::add_directory_choice(const QString& title, const QString& child_name) {
  menu_->addAction(title + "…", this, [this, title, child_name] {
    show_directory_dialog(this, title, [this, child_name](const QString& directory) {
      commit_value(QDir(directory).filePath(child_name));
    });
  });
}

QString ChoiceField::value() const {
  return normalize_path_input(line_edit_->text());
}

void ChoiceField::commit_value(const QString& value) {
  line_edit_->setText(value);
  emit line_edit_->editingFinished();
}

double parse_number(const QLineEdit& field, const char* field_name) {
  bool is_valid = false;
  const double number = field.text().toDouble(&is_valid);
  if (!is_valid)
    throw InputError("{} must be a number, such as 0.01; got \"{}\"", field_name, field.text().toStdString());
  return number;
}

void set_number(QLineEdit& field, double number) {
  field.setText(QString::number(number, 'g', QLocale::FloatingPointShortest));
}

void add_field(QFormLayout& form, const char* object_name, const QString& label, QWidget* field,
               const QString& tooltip) {
  QLabel* label_widget = views::make_plain_label(label);
  label_widget->setBuddy(field);
  label_widget->setToolTip(views::escape_tooltip(tooltip));
  field->setToolTip(label_widget->toolTip());
  field->setObjectName(object_name);
  form.addRow(label_widget, field);
}

FormDialog::FormDialog(QWidget* parent, const QString& title, const QString& description, const QString& accept_label)
    : QDialog(parent), form_(new QFormLayout) {
  setAttribute(Qt::WA_DeleteOnClose);
  setWindowTitle(title);
  QLabel* description_label = views::make_plain_label(description);
  description_label->setWordWrap(true);
  description_label->setMinimumWidth(kDialogWidth);
  auto* buttons = new QDialogButtonBox(QDialogButtonBox::Cancel);
  accept_button_ = buttons->addButton(accept_label, QDialogButtonBox::AcceptRole);
  connect(buttons, &QDialogButtonBox::accepted, this, &QDialog::accept);
  connect(buttons, &QDialogButtonBox::rejected, this, &QDialog::reject);

  auto* layout = new QVBoxLayout(this);
  layout->setSpacing(12);
  form_->setSpacing(6);
  layout->addWidget(description_label);
  layout->addLayout(form_);
  layout->addStretch();
  layout->addWidget(buttons);
  // setDefault() takes effect only after the button has been added to the dialog.
  accept_button_->setDefault(true);
}

void FormDialog::open_with_field(ChoiceField* field, const QString& default_value,
                                 const std::function<void(const QString&)>& on_accepted) {
  connect(field->get_line_edit(), &QLineEdit::textChanged, this,
          [this, field] { accept_button_->setDisabled(field->value().isEmpty()); });
  connect(this, &QDialog::accepted, this, [field, on_accepted] { on_accepted(field->value()); });
  field->get_line_edit()->setText(default_value);
  field->get_line_edit()->selectAll();
  field->setFocus();
  open();
}

void show_model_dialog(QWidget* parent, const QString& default_value, const TextCallback& on_selected) {
  auto* dialog = new FormDialog(parent, "Open model",
                                "Enter a Hugging Face id, or choose a directory or checkpoint file. An id is "
                                "downloaded once, into the standard Hugging Face cache.",
                                "Open");
  auto* field = new ChoiceField("owner/name, or a path");
  field->add_directory_choice("Model directory");
  field->add_file_choice("Checkpoint file");
  add_field(dialog->get_form(), "model", "Model", field,
            "A model directory contains config.json, the tokenizer and the weights.");
  auto* revision = new QLineEdit;
  revision->setPlaceholderText("Optional: a branch, tag or commit");
  add_field(dialog->get_form(), "revision", "Revision", revision, "The commit, branch or tag of a Hugging Face id.");
  QStringList family_names;
  for (const engine::FamilySummary& family : engine::list_supported_families())
    family_names.append(QString::fromStdString(family.name));
  auto* families = new QLabel(family_names.join(", "));
  families->setWordWrap(true);
  add_field(dialog->get_form(), "families", "Families", families,
            "The supported architectures. espalier-cli models also lists their export formats.");
  dialog->open_with_field(field, default_value, [revision, on_selected](const QString& model) {
    const QString text = revision->text().trimmed();
    on_selected(text.isEmpty() ? model : model.section('@', 0, 0) + '@' + text);
  });
}

QFileDialog& show_open_file_dialog(QWidget* parent, const QString& title, const QString& filter,
                                   const TextCallback& on_selected) {
  QFileDialog* dialog = make_file_dialog(parent, title, filter);
  dialog->setFileMode(QFileDialog::ExistingFile);
  QObject::connect(dialog, &QFileDialog::fileSelected, dialog, on_selected);
  return open_deferred(dialog);
}

void show_directory_dialog(QWidget* parent, const QString& title, const TextCallback& on_selected) {
  QFileDialog& dialog = show_open_file_dialog(parent, title, {}, on_selected);
  dialog.setFileMode(QFileDialog::Directory);
  dialog.setOption(QFileDialog::ShowDirsOnly);
}

QFileDialog& show_save_file_dialog(QWidget* parent, const QString& title, const QStringList& filters,
                                   const QString& default_stem,
                                   const std::function<void(const QString&, int)>& on_selected) {
  QFileDialog* dialog = make_file_dialog(parent, title, filters.join(";;"));
  dialog->setAcceptMode(QFileDialog::AcceptSave);
  const auto update_default_suffix = [dialog](const QString& filter) {
    dialog->setDefaultSuffix(QRegularExpression(R"(\*\.(\w+))").match(filter).captured(1));
  };
  update_default_suffix(filters.front());
  dialog->selectFile(default_stem + '.' + dialog->defaultSuffix());
  QObject::connect(dialog, &QFileDialog::filterSelected, dialog, update_default_suffix);
  QObject::connect(dialog, &QFileDialog::fileSelected, dialog, [dialog, filters, on_selected](const QString& path) {
    on_selected(path, static_cast<int>(filters.indexOf(dialog->selectedNameFilter())));
  });
  return open_deferred(dialog);
}

OverwritePolicy get_confirmed_policy(const QString& path) {
  return QFileInfo::exists(path) ? OverwritePolicy::replace : OverwritePolicy::reject;
}

void show_confirmation_dialog(QWidget* parent, const QString& message, const QString& accept_label,
                              const QString& reject_label, const std::function<void()>& on_accepted) {
  QMessageBox* box = make_message_box(parent, QMessageBox::Question, message);
  const QPushButton* accept_button = box->addButton(accept_label, QMessageBox::AcceptRole);
  box->setDefaultButton(box->addButton(reject_label, QMessageBox::RejectRole));
  QObject::connect(box, &QMessageBox::finished, box, [box, accept_button, on_accepted] {
    if (box->clickedButton() == accept_button) on_accepted();
  });
  box->open();
}

void show_error_dialog(QWidget* parent, const QString& title, const QString& error_message) {
  make_message_box(parent, QMessageBox::Warning, title + "\n\n" + error_message)->open();
}

void show_about_dialog(QWidget* parent) {
  QMessageBox* box = make_message_box(parent, QMessageBox::NoIcon,
                                      "Espalier " ESPALIER_VERSION
                                      "\n\nA workbench that prunes and quantizes pretrained "
                                      "models.\nFree software under the GNU GPL, version 3 or later.");
  box->setIconPixmap(parent->windowIcon().pixmap(64));
  box->open();
}

}  // namespace espalier::gui
