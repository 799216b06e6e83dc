#include "app/gui/commands/file_commands.h"

#include <QAbstractItemView>
#include <QAction>
#include <QCheckBox>
#include <QClipboard>
#include <QDir>
#include <QFormLayout>
#include <QGuiApplication>
#include <QMenu>
#include <QPointer>

#include "app/gui/commands/export_dialog.h"
#include "app/gui/common/dialogs.h"
#include "app/gui/common/paths.h"
#include "app/gui/pages/overview_page.h"
#include "app/gui/workspace/actions.h"
#include "app/gui/workspace/operations.h"
#include "app/gui/workspace/workspace.h"
#include "app/inputs/inputs.h"
#include "app/tasks/command_line.h"
#include "core/project/project.h"
#include "core/project/project_copier.h"
#include "views/common/figure_export.h"
#include "views/common/format.h"
#include "views/common/widgets.h"
#include "views/overview/report.h"

namespace espalier::gui {
namespace {

/// `make_bytes` runs on the workspace's I/O thread.
void save_file(Workspace& workspace, const QString& path, const std::function<QByteArray()>& make_bytes) {
  workspace.get_io_queue().post(
      {},
      [path, make_bytes, on_existing = get_confirmed_policy(path)] {
        write_output_file(path.toStdString(), make_bytes().toStdString(), on_existing);
        return path;
      },
      [&workspace](const QString& saved_path) { emit workspace.status_message_posted("Saved " + saved_path); },
      make_error_handler(workspace, "The file cannot be saved."));
}

void show_save_figure_dialog(QWidget& window, Workspace& workspace, QWidget& figure) {
  show_save_file_dialog(
      &window, "Save figure", {"PNG image (*.png)", "PDF document (*.pdf)"}, to_file_stem(figure.accessibleName()),
      [&workspace, figure = QPointer(&figure)](const QString& path, int) {
        if (!figure) return;
        if (path.endsWith(".pdf", Qt::CaseInsensitive)) {
          save_file(workspace, path, [pdf = views::render_figure_pdf(*figure)] { return pdf; });
        } else {
          save_file(workspace, path,
                    [image = views::render_figure_image(*figure)] { return views::encode_png(image); });
        }
      });
}

void show_save_table_dialog(QWidget& window, Workspace& workspace, QWidget& table) {
  show_save_file_dialog(&window, "Save table", {"CSV (*.csv)"}, to_file_stem(table.accessibleName()),
                        [&workspace, csv = views::to_csv(*static_cast<QAbstractItemView&>(table).model())](
                            const QString& path, int) { save_file(workspace, path, [csv] { return csv; }); });
}

struct SaveHandler {
  bool (*supports)(const QWidget&);
  void (*show_dialog)(QWidget& window, Workspace&, QWidget& widget);
  const char* label;
};

constexpr SaveHandler kFigureHandler{views::has_figure_export, show_save_figure_dialog, "Save as PNG or PDF…"};
constexpr SaveHandler kTableHandler{views::has_csv_export, show_save_table_dialog, "Save as CSV…"};

void add_save_action(QMenu& menu, const QString& label, const SaveHandler& handler, Workspace& workspace,
                     QWidget& widget) {
  menu.addAction(label, &widget, [&] { handler.show_dialog(*widget.window(), workspace, widget); });
}

void populate_on_show(QMenu& menu, const SaveHandler& handler, QWidget& window, Workspace& workspace) {
  QObject::connect(&menu, &QMenu::aboutToShow, &window, [&] {
    menu.clear();
    for (QWidget* widget : window.findChildren<QWidget*>()) {
      if (!widget->isVisible() || !handler.supports(*widget)) continue;
      add_save_action(menu, views::escape_mnemonics(widget->accessibleName()) + "…", handler, workspace, *widget);
    }
    if (menu.isEmpty()) menu.addAction("None visible")->setEnabled(false);
  });
}

/// If `includes_private_data` is false, absolute paths are reduced to their last component.
QString make_command_line(const RunRecord& run, bool includes_private_data) {
  std::string model = run.model.name;
  Recipe recipe = run.recipe;
  for (std::string* path : {&model, &recipe.calibration.source, &recipe.evaluation.source, &recipe.sam.annotations_path,
                            &recipe.sam.detections_path}) {
    if (!includes_private_data && path->starts_with('/'))
      *path = views::get_basename(views::to_qstring(*path)).toStdString();
  }
  return views::to_qstring(tasks::make_compress_command(pin_revision(model, run.model.revision), "study.h5", recipe));
}

void save_report(Workspace& workspace, const RunRecord& run, const QString& path, bool includes_private_data) {
  workspace.get_io_queue().post(
      {},
      [run, project_path = workspace.get_project_path().toStdString()] {
        return load_run_detail(project_path, run, 0);
      },
      [&workspace, run, path, includes_private_data](const views::RunDetail& detail) {
        const views::Report report{run, detail, make_command_line(run, includes_private_data), includes_private_data,
                                   views::render_report_figures(run, detail)};
        save_file(workspace, path, [report] { return views::render_report_html(report).toUtf8(); });
      },
      make_error_handler(workspace, "The report cannot be written."));
}

QString report_copy_result(Workspace& workspace, const CopyReport& report, const QString& path) {
  QString status_message = views::to_qstring(format_copy_report(report, path.toStdString()));
  if (!report.skipped_run_ids.empty()) emit workspace.failed("The copy is incomplete.", status_message);
  return status_message;
}

void start_save_as(Workspace& workspace, const QString& path) {
  workspace.get_job_runner().submit(
      "Saving the project",
      [project_path = workspace.get_project_path().toStdString(), copy_path = path.toStdString()](const Job& job) {
        return ProjectCopier::save_as(Project::open(project_path), copy_path, job);
      },
      [&workspace, path](const CopyReport& report) {
        // Jobs queued during the copy write to the original project, so switch only if there are none.
        if (workspace.get_job_runner().get_queue().size() == 1) workspace.switch_to_copy(path);
        return report_copy_result(workspace, report, path);
      });
}

void show_archive_dialog(QWidget& window, Workspace& workspace) {
  auto* dialog = new FormDialog(&window, "Archive project",
                                "Writes all runs to one zip file for sharing. The model is not included.", "Archive");
  const QFileInfo project(workspace.get_project_path());
  const QString name = project.completeBaseName() + ".zip";
  auto* field = new ChoiceField("A .zip file that does not exist yet");
  field->add_directory_choice("Choose the parent directory", name);
  add_field(dialog->get_form(), "archive_file", "Output file", field, "Existing files are never overwritten.");
  auto* weights_checkbox = new QCheckBox("Include weights");
  weights_checkbox->setChecked(true);
  add_field(dialog->get_form(), "archive_weights", {}, weights_checkbox,
            "Without weights, runs can be viewed but not exported or evaluated.");
  auto* private_data_checkbox = new QCheckBox("Include private data, notes and paths");
  add_field(dialog->get_form(), "archive_private_data", {}, private_data_checkbox,
            "Includes the calibration and evaluation tokens, run notes, the masks of your images, and absolute paths. "
            "What if and Resume require the tokens.");
  dialog->open_with_field(
      field, project.dir().filePath(name), [&workspace, weights_checkbox, private_data_checkbox](const QString& path) {
        workspace.get_job_runner().submit(
            "Archiving",
            [project_path = workspace.get_project_path().toStdString(), archive_path = path.toStdString(),
             settings =
                 CopyOptions{weights_checkbox->isChecked(), private_data_checkbox->isChecked()}](const Job& job) {
              return ProjectCopier::write_archive(Project::open(project_path), archive_path, settings, job);
            },
            [&workspace, path](const CopyReport& report) { return report_copy_result(workspace, report, path); });
      });
}

constexpr const char* kRecipeFileFilter = "Recipes (*.json)";
constexpr qint64 kMaxRecipeBytes = 1 << 20;

void load_recipe_file(Workspace& workspace, const QString& path, const QString& error_title) {
  workspace.get_io_queue().post(
      {},
      [file = path.toStdString(), kind = workspace.get_model().kind] {
        Recipe recipe = apply_default_compression(load_recipe(file), kind);
        validate_settings(recipe, kind);
        return recipe;
      },
      [&workspace](const Recipe& recipe) { workspace.get_recipe_draft().push_edit(recipe, "loading a recipe"); },
      make_error_handler(workspace, error_title));
}

void save_recipe_file(Workspace& workspace, const QString& path) {
  workspace.get_io_queue().post(
      {},
      [recipe = workspace.get_recipe_draft().value(), path, on_existing = get_confirmed_policy(path)] {
        save_recipe(recipe, path.toStdString(), on_existing);
        return path;
      },
      [&workspace](const QString& saved_path) { emit workspace.status_message_posted("Saved " + saved_path); },
      make_error_handler(workspace, "The recipe cannot be saved."));
}

void copy_command_line(Workspace& workspace) {
  Recipe recipe = workspace.get_recipe_draft().value();
  make_sources_absolute(recipe);
  const QString command = views::to_qstring(tasks::make_compress_command(
      workspace.get_model().name.toStdString(), workspace.get_output_project_path().toStdString(), recipe,
      workspace.get_device().toStdString()));
  QGuiApplication::clipboard()->setText(command);
  emit workspace.status_message_posted("Copied: " + command);
}

bool is_model_path(const QFileInfo& file) {
  if (file.isDir()) return QDir(file.filePath()).exists("config.json");
  return file.fileName() == "config.json" || QStringList{"safetensors", "bin", "pt", "pth"}.contains(file.suffix());
}

void set_calibration_source(Workspace& workspace, const QString& path) {
  Recipe recipe = workspace.get_recipe_draft().value();
  recipe.calibration.source = path.toStdString();
  workspace.get_recipe_draft().push_edit(recipe, "the change of calibration source");
  emit workspace.status_message_posted("Calibration source set to " + path);
}

}  // namespace

void connect_save_menus(QWidget& window, Workspace& workspace, QMenu& figure_menu, QMenu& table_menu) {
  populate_on_show(figure_menu, kFigureHandler, window, workspace);
  populate_on_show(table_menu, kTableHandler, window, workspace);
}

bool show_save_context_menu(QWidget& window, Workspace& workspace, const QPoint& position) {
  for (QWidget* widget = window.childAt(position); widget; widget = widget->parentWidget()) {
    for (const SaveHandler* handler : {&kFigureHandler, &kTableHandler}) {
      if (!handler->supports(*widget)) continue;
      auto* menu = new QMenu(&window);
      menu->setAttribute(Qt::WA_DeleteOnClose);
      add_save_action(*menu, handler->label, *handler, workspace, *widget);
      menu->popup(window.mapToGlobal(position));
      return true;
    }
  }
  return false;
}

void show_save_report_dialog(QWidget& window, Workspace& workspace) {
  const RunRecord& run = *workspace.get_selection().get_run();
  show_save_file_dialog(&window, "Save report", {"Report (*.html)", "Report with notes and full paths (*.html)"},
                        to_file_stem(views::get_model_title(run) + ' ' + views::format_run_title(run)),
                        [&workspace, run](const QString& path, int filter_index) {
                          save_report(workspace, run, path, filter_index == 1);
                        });
}

void connect_copy_commands(QWidget& window, const Actions& actions, Workspace& workspace) {
  QObject::connect(actions.archive_project, &QAction::triggered, &window,
                   [&] { show_archive_dialog(window, workspace); });
  QObject::connect(actions.save_project_as, &QAction::triggered, &window, [&] {
    show_save_file_dialog(&window, "Save project as", {kProjectFileFilter},
                          QFileInfo(workspace.get_project_path()).completeBaseName() + "-copy",
                          [&](const QString& path, int) { start_save_as(workspace, path); })
        .setOption(QFileDialog::DontConfirmOverwrite);
  });
}

void connect_file_commands(QWidget& window, const Actions& actions, Workspace& workspace) {
  const auto connect_action = [&](QAction* action, const auto& handler) {
    QObject::connect(action, &QAction::triggered, &window, handler);
  };
  connect_action(actions.open_model, [&] {
    const QString current_model = workspace.get_model().name;
    show_model_dialog(&window, current_model.isEmpty() ? kSampleModel : current_model,
                      [&](const QString& name) { start_model_load(workspace, name); });
  });
  connect_action(actions.new_project, [&] {
    // An existing project is opened, not overwritten.
    show_save_file_dialog(&window, "New project", {kProjectFileFilter}, "study", [&](const QString& path, int) {
      workspace.create_project(path);
    }).setOption(QFileDialog::DontConfirmOverwrite);
  });
  connect_action(actions.open_project, [&] {
    show_open_file_dialog(&window, "Open project", kProjectFileFilter,
                          [&](const QString& path) { workspace.open_project(path); });
  });
  connect_action(actions.reload_runs, [&] {
    workspace.reload_runs();
    workspace.get_slurm_monitor().watch_project(workspace.get_project_path());
  });
  connect_action(actions.load_recipe, [&] {
    show_open_file_dialog(&window, "Load recipe", kRecipeFileFilter, [&](const QString& path) {
      load_recipe_file(workspace, path, "The recipe cannot be loaded.");
    });
  });
  connect_action(actions.save_recipe, [&] {
    show_save_file_dialog(&window, "Save recipe", {kRecipeFileFilter}, "recipe",
                          [&](const QString& path, int) { save_recipe_file(workspace, path); });
  });
  connect_action(actions.copy_command, [&] { copy_command_line(workspace); });
  connect_action(actions.save_report, [&] { show_save_report_dialog(window, workspace); });
  connect_action(actions.import_model, [&] {
    auto* field = new ChoiceField("A GGUF file or a compressed-tensors directory");
    field->add_file_choice("GGUF file");
    field->add_directory_choice("compressed-tensors directory");
    auto* dialog = new FormDialog(&window, "Import a baseline",
                                  "Adds another tool's export of the open model as a run. It is calibrated and "
                                  "evaluated as the recipe specifies.",
                                  "Import");
    add_field(dialog->get_form(), "import_path", "Export", field, "The file or directory that the other tool wrote.");
    dialog->open_with_field(field, {}, [&](const QString& path) { start_import(workspace, path); });
  });
  connect_action(actions.export_run, [&] { show_export_dialog(&window, workspace); });
  connect_action(actions.quit, [&] { window.close(); });
  connect_save_menus(window, workspace, *actions.save_figure, *actions.save_table);
}

void open_dropped_path(Workspace& workspace, const QString& path) {
  const QFileInfo file(path);
  if (Project::has_project_extension(path.toStdString())) {
    if (workspace.get_job_runner().is_busy()) {
      emit workspace.failed("The project cannot be opened now.", "Wait for the queued jobs to finish, or stop them.");
    } else {
      workspace.open_project(path);
    }
  } else if (is_model_path(file)) {
    start_model_load(workspace, path);
  } else if (file.suffix() == "json" && file.size() < kMaxRecipeBytes) {
    load_recipe_file(workspace, path,
                     "This file is not a valid recipe. To use it as calibration data, select it in the recipe panel.");
  } else {
    set_calibration_source(workspace, path);
  }
}

}  // namespace espalier::gui
