#include "app/gui/commands/export_dialog.h"

#include <QButtonGroup>
#include <QFileInfo>
#include <QFormLayout>
#include <QGridLayout>
#include <QLabel>
#include <QPointer>
#include <QRadioButton>
#include <algorithm>
#include <stop_token>

#include "app/gui/common/dialogs.h"
#include "app/gui/common/paths.h"
#include "app/gui/workspace/workspace.h"
#include "app/tasks/tasks.h"
#include "core/config/runtime.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::gui {
namespace {

constexpr int kNoteWidthChars = 72;

QString get_format_description(const ExportFormatInfo& format, ModelKind kind) {
  const bool is_weights_only = kind == ModelKind::sam && format.format == ExportFormat::dense;
  return QString("%1\nLoads in %2.")
      .arg(views::to_qstring(is_weights_only ? "Weights only: activations stay in float." : format.summary),
           views::to_qstring(format.loaders));
}

void start_export(Workspace& workspace, const std::string& project_path, const std::string& run_id, ExportFormat format,
                  const QString& path) {
  workspace.get_job_runner().submit(
      "Exporting",
      [project_path, run_id, format, destination = path.toStdString()](const Job& job) {
        return tasks::export_run(project_path, run_id, format, destination, job);
      },
      [path](std::uintmax_t bytes) {
        return QString("Exported %1 to %2").arg(views::format_size(static_cast<std::int64_t>(bytes)), path);
      });
}

void load_export_options(Workspace& workspace, const std::string& project_path, const std::string& run_id,
                         const QPointer<ExportFormatList>& format_list) {
  std::stop_source stop_source;
  QObject::connect(format_list, &QObject::destroyed, [stop_source]() mutable { stop_source.request_stop(); });
  workspace.get_io_queue().post(
      "export sizes",
      [project_path, run_id, stop = stop_source.get_token()] {
        return tasks::list_export_options(project_path, run_id, {stop});
      },
      [format_list](const std::vector<engine::ExportOption>& options) {
        if (format_list) format_list->show_options(options);
      },
      [format_list](const Failure& failure) {
        if (format_list) format_list->show_error(failure.message);
      });
}

}  // namespace

ExportFormatList::ExportFormatList(RunRecord run)
    : run_(std::move(run)), buttons_(new QButtonGroup(this)), error_label_(views::make_warning_label()) {
  auto* layout = new QGridLayout(this);
  layout->setContentsMargins(0, 0, 0, 12);
  layout->setHorizontalSpacing(18);
  layout->setVerticalSpacing(10);
  layout->setColumnStretch(2, 1);
  for (const ExportFormatInfo& format : kExportFormats) {
    const int index = static_cast<int>(format.format);
    const QString name = views::to_qstring(format.name);
    auto* button = new QRadioButton(name);
    button->setObjectName("export_as_" + name);
    buttons_->addButton(button, index);
    const Row& row = rows_.emplace_back(
        Row{views::make_heading_label("…"), views::make_plain_label(get_format_description(format, run_.kind))});
    row.size_label->setObjectName("export_size_" + name);
    row.size_label->setAlignment(Qt::AlignRight | Qt::AlignVCenter);
    row.size_label->setMinimumWidth(row.size_label->fontMetrics().horizontalAdvance("888.8 MB"));
    row.note_label->setObjectName("export_note_" + name);
    row.note_label->setWordWrap(true);
    row.note_label->setMinimumSize(kNoteWidthChars * fontMetrics().averageCharWidth(), 2 * fontMetrics().lineSpacing());
    layout->addWidget(button, index, 0);
    layout->addWidget(row.size_label, index, 1);
    layout->addWidget(row.note_label, index, 2);
    if (const auto reason = get_unsupported_reason(format.format, run_)) disable_format(format.format, *reason);
  }
  error_label_->setObjectName("export_problem");
  layout->addWidget(error_label_, layout->rowCount(), 0, 1, -1);
  error_label_->hide();
  select_default_format();
}

ExportFormat ExportFormatList::get_selected_format() const {
  return static_cast<ExportFormat>(buttons_->checkedId());
}

void ExportFormatList::show_options(const std::vector<engine::ExportOption>& options) {
  for (const engine::ExportOption& option : options) {
    if (option.bytes) {
      rows_.at(static_cast<int>(option.format))
          .size_label->setText(views::format_size(static_cast<qint64>(*option.bytes)));
    } else {
      disable_format(option.format, option.unsupported_reason);
    }
  }
  if (!buttons_->checkedButton()->isEnabled()) select_default_format();
}

void ExportFormatList::show_error(const QString& error_message) {
  for (const Row& row : rows_) row.size_label->clear();
  error_label_->setText("This run cannot be exported: " + error_message);
  error_label_->show();
}

void ExportFormatList::disable_format(ExportFormat format, const std::string& reason) {
  const int index = static_cast<int>(format);
  buttons_->button(index)->setEnabled(false);
  rows_.at(index).size_label->clear();
  rows_.at(index).note_label->setText("Unsupported for this run: " + views::to_qstring(reason) + '.');
  rows_.at(index).note_label->setForegroundRole(QPalette::PlaceholderText);
}

void ExportFormatList::select_default_format() {
  const auto get_button = [this](ExportFormat format) { return buttons_->button(static_cast<int>(format)); };
  const std::span<const ExportFormat> formats = get_recommended_formats(run_);
  const auto first_enabled =
      std::ranges::find_if(formats, [&](ExportFormat format) { return get_button(format)->isEnabled(); });
  get_button(first_enabled == formats.end() ? ExportFormat::dense : *first_enabled)->setChecked(true);
}

void show_export_dialog(QWidget* parent, Workspace& workspace) {
  const RunRecord run = *workspace.get_selection().get_run();
  const std::string project_path = workspace.get_project_path().toStdString();
  auto* dialog =
      new FormDialog(parent, "Export",
                     QString("Exports “%1” to a new directory, with a model card. Weights are not requantized.")
                         .arg(views::to_qstring(get_run_title(run))),
                     "Export");
  auto* format_list = new ExportFormatList(run);
  dialog->get_form().addRow(format_list);
  load_export_options(workspace, project_path, run.id, format_list);

  const QString default_path = make_export_path(workspace.get_project_path(), run);
  auto* field = new ChoiceField("A directory that does not exist yet");
  field->add_directory_choice("Choose the parent directory", QFileInfo(default_path).fileName());
  add_field(dialog->get_form(), "export_folder", "Output directory", field,
            "Existing files are never overwritten. For gguf, a path that ends in .gguf writes only that file.");
  dialog->open_with_field(field, default_path,
                          [&workspace, project_path, id = run.id, format_list](const QString& path) {
                            start_export(workspace, project_path, id, format_list->get_selected_format(), path);
                          });
}

}  // namespace espalier::gui
