#pragma once

#include <QDialog>
#include <QFileDialog>
#include <QLineEdit>
#include <QSpinBox>
#include <QString>
#include <functional>
#include <optional>

#include "core/common/atomic_files.h"

class QFormLayout;
class QMenu;

/// Form controls shared by the recipe panel and the dialogs.
namespace espalier::gui {

/// A spin box for an optional integer. The value `min_value - 1` means unset and is displayed as `unset_text`.
class OptionalSpinBox : public QSpinBox {
 public:
  OptionalSpinBox(int min_value, const QString& unset_text);

  std::optional<int> get_count() const;
  void set_count(std::optional<int> count);
};

/// A line edit for a name or path, with a menu of presets and file dialogs.
class ChoiceField : public QWidget {
 public:
  explicit ChoiceField(const QString& placeholder);

  void add_choice(const QString& title, const QString& value);
  void add_file_choice(const QString& title);
  /// If `child_name` is not empty, it is appended to the selected directory.
  void add_directory_choice(const QString& title, const QString& child_name = {});

  QLineEdit* get_line_edit() const { return line_edit_; }
  QString value() const;

 private:
  void commit_value(const QString& value);

  QLineEdit* line_edit_;
  QMenu* menu_;
};

/// Locale-independent. Throws InputError naming `field_name` if the text is not a number.
double parse_number(const QLineEdit& field, const char* field_name);
void set_number(QLineEdit& field, double number);

/// Adds a row to `form`, and sets `object_name` on `field` and `tooltip` on both the label and `field`.
void add_field(QFormLayout& form, const char* object_name, const QString& label, QWidget* field,
               const QString& tooltip);

class ChoiceField;

/// A dialog with a description, a form and an accept button. It is deleted on close.
class FormDialog : public QDialog {
 public:
  FormDialog(QWidget* parent, const QString& title, const QString& description, const QString& accept_label);

  QFormLayout& get_form() const { return *form_; }
  QPushButton& get_accept_button() const { return *accept_button_; }

  /// Opens the dialog with `field` as a required input: the accept button is disabled while it is empty.
  void open_with_field(ChoiceField* field, const QString& default_value,
                       const std::function<void(const QString&)>& on_accepted);

 private:
  QFormLayout* form_;
  QPushButton* accept_button_;
};

// Non-blocking dialogs: each function returns immediately and invokes its callback only if the user accepts.

inline constexpr const char* kProjectFileFilter = "Espalier projects (*.h5 *.hdf5)";

using TextCallback = std::function<void(const QString&)>;

void show_model_dialog(QWidget* parent, const QString& default_value, const TextCallback& on_selected);
/// `filter` is a Qt name filter, such as "Recipes (*.json)".
QFileDialog& show_open_file_dialog(QWidget* parent, const QString& title, const QString& filter,
                                   const TextCallback& on_selected);
void show_directory_dialog(QWidget* parent, const QString& title, const TextCallback& on_selected);
/// A file name without an extension gets that of the selected filter. `on_selected` also receives the filter's index.
QFileDialog& show_save_file_dialog(QWidget* parent, const QString& title, const QStringList& filters,
                                   const QString& default_stem,
                                   const std::function<void(const QString&, int filter)>& on_selected);
/// Overwrite policy for a `path` just returned by `show_save_file_dialog`, which has confirmed replacing an existing
/// file.
OverwritePolicy get_confirmed_policy(const QString& path);
/// The `reject_label` button is the default.
void show_confirmation_dialog(QWidget* parent, const QString& message, const QString& accept_label,
                              const QString& reject_label, const std::function<void()>& on_accepted);

void show_error_dialog(QWidget* parent, const QString& title, const QString& error_message);
void show_about_dialog(QWidget* parent);

}  // namespace espalier::gui
