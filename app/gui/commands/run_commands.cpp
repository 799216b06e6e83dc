#include "app/gui/commands/run_commands.h"

#include <QAction>
#include <QCheckBox>
#include <QFormLayout>
#include <QPlainTextEdit>
#include <QProcess>
#include <QPushButton>
#include <QRegularExpression>
#include <QSettings>

#include "app/gui/common/dialogs.h"
#include "app/gui/common/paths.h"
#include "app/gui/recipe/recipe_fields.h"
#include "app/gui/workspace/actions.h"
#include "app/gui/workspace/operations.h"
#include "app/gui/workspace/workspace.h"
#include "app/slurm/slurm.h"
#include "app/tasks/sweep.h"
#include "core/project/project.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::gui {
namespace {

using views::to_qstring;

constexpr int kMethodColumns = 3;
constexpr const char* kSbatchKey = "sbatch_options";

QStringList split_items(const QLineEdit& line_edit) {
  static const QRegularExpression separator(R"([,;\s]+)");
  return line_edit.text().split(separator, Qt::SkipEmptyParts);
}

std::vector<int> parse_bit_widths(const QLineEdit& line_edit) {
  std::vector<int> bits;
  for (const QString& item : split_items(line_edit)) {
    bool is_valid = false;
    bits.push_back(item.toInt(&is_valid));
    if (!is_valid)
      throw InputError("invalid bit width \"{}\"; expected a list of integers, such as 8, 4, 3", item.toStdString());
  }
  return bits;
}

class SweepDialog : public FormDialog {
 public:
  SweepDialog(QWidget* parent, Workspace& workspace)
      : FormDialog(parent, "Sweep",
                   "Queues a run for each valid combination, and plots it in Curves when it finishes. All other "
                   "settings, such as calibration and evaluation, come from the recipe panel.",
                   "Start"),
        base_recipe_(workspace.get_recipe_draft().value()),
        kind_(workspace.get_model().kind) {
    models_->setPlainText(workspace.get_model().name);
    models_->setTabChangesFocus(true);
    models_->setFixedHeight(fontMetrics().lineSpacing() * 4);
    add_field(get_form(), "sweep_models", "Models", models_,
              "One per line: a Hugging Face id, a directory or a checkpoint file.");
    add_method_checkboxes();
    add_list_fields();
    keeps_weights_->setChecked(true);
    add_field(get_form(), "sweep_keeps_weights", {}, keeps_weights_,
              "Without weights, a run uses less disk space and keeps its masks, heatmaps and metrics, but cannot be "
              "exported or evaluated again.");
    if (slurm::is_installed()) add_cluster_fields();
    plan_label_->setObjectName("sweep_plan");
    error_label_->setObjectName("sweep_problem");
    plan_label_->setFont(views::make_heading_font());
    get_form().addRow(plan_label_);
    get_form().addRow(error_label_);

    connect(models_, &QPlainTextEdit::textChanged, this, &SweepDialog::update_plan);
    connect(this, &QDialog::accepted, this, [this, &workspace] { submit_sweep(workspace); });
    update_plan();
  }

 private:
  void add_method_checkboxes() {
    auto* group = new QWidget;
    auto* layout = new QGridLayout(group);
    layout->setContentsMargins({});
    for (const MethodInfo& method : get_methods(kind_)) {
      const int index = static_cast<int>(methods_.size());
      QCheckBox* box = methods_.emplace_back(new QCheckBox(to_qstring(method.display_name)));
      box->setObjectName("sweep_" + to_qstring(method.name));
      box->setToolTip(views::escape_tooltip(to_qstring(method.summary)));
      box->setChecked(method.method == base_recipe_.method);
      layout->addWidget(box, index / kMethodColumns, index % kMethodColumns);
      connect(box, &QCheckBox::toggled, this, &SweepDialog::update_plan);
    }
    add_field(get_form(), "sweep_methods", "Methods", group, "Each method is one series in Curves.");
  }

  QLineEdit* add_list_field(const char* name, const QString& label, const QString& text, const QString& placeholder,
                            const QString& tooltip) {
    auto* line_edit = new QLineEdit(text);
    line_edit->setPlaceholderText(placeholder);
    add_field(get_form(), name, label, line_edit, tooltip);
    connect(line_edit, &QLineEdit::textChanged, this, &SweepDialog::update_plan);
    return line_edit;
  }

  void add_list_fields() {
    if (kind_ == ModelKind::sam) {
      bits_ = add_list_field("sweep_bits", "Weight bits", base_recipe_.runtime ? "8, 4" : "8, 6, 4", "As in the recipe",
                             "From 4 to 8.");
      activation_bits_ = add_list_field("sweep_activation_bits", "Activation bits", base_recipe_.runtime ? "8" : "",
                                        "Same as weights", "From 4 to 8, or 16 to leave them in float.");
      return;
    }
    const bool prunes = base_recipe_.sparsity || base_recipe_.prunes_to_size();
    const QString bits = base_recipe_.quantization && !base_recipe_.allocates_formats()
                             ? QString::number(base_recipe_.quantization->bits)
                             : QString();
    sparsities_ = add_list_field("sweep_sparsities", "Sparsities", prunes ? "30%, 50%, 70%, 2:4" : "", "Unpruned",
                                 "Fractions and N:M patterns. 0 leaves the weights unpruned.");
    bits_ = add_list_field("sweep_bits", "Bits", prunes ? bits : "8, 4", "Unquantized",
                           "From 2 to 8, or 16 to leave the weights unquantized.");
  }

  void add_cluster_fields() {
    uses_slurm_ = new QCheckBox("Run on the cluster, with Slurm");
    add_field(get_form(), "sweep_uses_slurm", {}, uses_slurm_,
              "Submits one job array. The project, models and datasets must be at the same paths on all nodes. The "
              "jobs continue after Espalier exits.");
    sbatch_options_ = new QLineEdit(QSettings().value(kSbatchKey, "--gres=gpu:1").toString());
    sbatch_options_->setEnabled(false);
    add_field(get_form(), "sweep_sbatch", "sbatch options", sbatch_options_,
              "For each task, such as --partition=gpu --gres=gpu:1 --time=2:00:00.");
    connect(uses_slurm_, &QCheckBox::toggled, sbatch_options_, &QWidget::setEnabled);
  }

  void submit_sweep(Workspace& workspace) const {
    if (uses_slurm_ == nullptr || !uses_slurm_->isChecked()) return start_sweep(workspace, get_sweep());
    QSettings().setValue(kSbatchKey, sbatch_options_->text());
    std::vector<std::string> options;
    for (const QString& argument : QProcess::splitCommand(sbatch_options_->text()))
      options.push_back(argument.toStdString());
    start_slurm_sweep(workspace, get_sweep(), options);
  }

  tasks::Sweep get_sweep() const {
    tasks::Sweep sweep{
        .base_recipe = base_recipe_, .bits = parse_bit_widths(*bits_), .keeps_weights = keeps_weights_->isChecked()};
    for (const QString& line : models_->toPlainText().split('\n')) {
      if (!line.trimmed().isEmpty()) sweep.models.push_back(normalize_path_input(line).toStdString());
    }
    for (std::size_t index = 0; index < methods_.size(); ++index) {
      if (methods_[index]->isChecked()) sweep.methods.push_back(get_methods(kind_)[index].method);
    }
    if (sweep.methods.empty()) throw InputError("choose at least one method");
    if (kind_ == ModelKind::sam) {
      sweep.base_recipe.sam.activation_bits.reset();
      sweep.activation_bits = parse_bit_widths(*activation_bits_);
      return sweep;
    }
    sweep.base_recipe.file_size_limit.reset();
    for (const QString& item : split_items(*sparsities_))
      sweep.sparsities.push_back(parse_sparsity_or_zero(item.toStdString()));
    if (sweep.sparsities.empty()) sweep.sparsities.emplace_back();
    if (sweep.bits.empty()) sweep.bits.push_back(LayerRule::kUnquantizedBits);
    return sweep;
  }

  void update_plan() {
    try {
      const std::vector<tasks::PlannedRun> runs = tasks::plan_sweep(get_sweep());
      QStringList titles;
      for (const tasks::PlannedRun& run : runs) titles.append(to_qstring(format_recipe(run.recipe)));
      titles.removeDuplicates();
      plan_label_->show_text(views::format_count_with_noun(std::ssize(runs), "run") + ": " + titles.join("; "));
      error_label_->hide();
    } catch (const InputError& error) {
      error_label_->setText(QString("Cannot start: ") + error.what());
      error_label_->show();
    }
    plan_label_->setVisible(error_label_->isHidden());
    get_accept_button().setEnabled(error_label_->isHidden());
  }

  Recipe base_recipe_;
  ModelKind kind_;
  QPlainTextEdit* models_ = new QPlainTextEdit;
  std::vector<QCheckBox*> methods_;
  QLineEdit* sparsities_ = nullptr;
  QLineEdit* bits_ = nullptr;
  QLineEdit* activation_bits_ = nullptr;
  QCheckBox* keeps_weights_ = new QCheckBox("Keep each run's weights");
  QCheckBox* uses_slurm_ = nullptr;
  QLineEdit* sbatch_options_ = nullptr;
  views::ElidedLabel* plan_label_ = new views::ElidedLabel;
  QLabel* error_label_ = views::make_warning_label();
};

constexpr int kMaxRunNameLength = 200;

void show_evaluation_dialog(QWidget& window, Workspace& workspace, const RunRecord& run) {
  const bool is_sam = run.kind == ModelKind::sam;
  auto* dialog =
      new FormDialog(&window, "Evaluate",
                     QString("Evaluates the selected run against its %1, and stores the metrics with the run.")
                         .arg(is_sam ? "reference model on other images" : "reference model on other text"),
                     "Evaluate");
  const EvaluationFields fields(dialog->get_form(), run.kind);
  if (is_sam) fields.load_from_recipe(run.recipe);
  QObject::connect(dialog, &QDialog::accepted, dialog, [&workspace, fields, run] {
    Recipe settings;
    fields.write_to_recipe(settings);
    start_evaluation(workspace, run, settings);
  });
  dialog->findChild<QLineEdit*>()->setFocus();
  dialog->open();
}

void show_notes_dialog(QWidget& window, Workspace& workspace, const RunRecord& run) {
  auto* dialog =
      new FormDialog(&window, "Name and notes", "The name and notes are stored with the run in the project.", "Save");
  auto* name = new QLineEdit(to_qstring(run.name));
  name->setMaxLength(kMaxRunNameLength);
  name->setPlaceholderText(to_qstring(format_recipe(run.recipe)));
  auto* notes = new QPlainTextEdit(to_qstring(run.notes));
  notes->setTabChangesFocus(true);
  add_field(dialog->get_form(), "name", "Name", name, "Shown instead of the recipe wherever the run is listed.");
  add_field(dialog->get_form(), "notes", "Notes", notes,
            "Shown in the Overview. Reports include notes only on request.");
  QObject::connect(dialog, &QDialog::accepted, dialog, [&workspace, name, notes, id = run.id] {
    workspace.get_io_queue().post(
        {},
        [id, project_path = workspace.get_project_path().toStdString(), title = name->text().simplified().toStdString(),
         text = notes->toPlainText().trimmed().toStdString()] {
          const Project project = Project::open(project_path);
          project.update_metadata(id, [&](RunRecord& record) {
            record.name = title;
            record.notes = text;
          });
          return project.read_run(id);
        },
        [&workspace](const RunRecord& record) { workspace.upsert_run(record); },
        make_error_handler(workspace, "The name and notes cannot be saved."));
  });
  name->selectAll();
  name->setFocus();
  dialog->open();
}

void show_delete_dialog(QWidget& window, Workspace& workspace, const RunRecord& run) {
  const QString message =
      QString("Delete the run “%1” of %2?\n\nIts weights, heatmaps and metrics are deleted permanently.")
          .arg(views::format_run_title(run), views::format_creation_time(run));
  show_confirmation_dialog(&window, message, "Delete", "Keep it", [&workspace, id = run.id] {
    workspace.get_io_queue().post(
        {},
        [id, project_path = workspace.get_project_path().toStdString()] {
          Project::open(project_path).remove_run(id);
          return id;
        },
        [&workspace](const std::string& removed_id) { workspace.remove_run(removed_id); },
        make_error_handler(workspace, "The run cannot be deleted."));
  });
}

void reuse_recipe(Workspace& workspace, const RunRecord& run) {
  workspace.load_run_recipe(run, run.recipe, "loading a run's recipe");
}

}  // namespace

void show_sweep_dialog(QWidget* parent, Workspace& workspace) {
  (new SweepDialog(parent, workspace))->open();
}

void connect_run_commands(QWidget& window, const Actions& actions, Workspace& workspace) {
  const auto connect_action = [&](QAction* action, const auto& handler) {
    QObject::connect(action, &QAction::triggered, &window, handler);
  };
  const auto get_selected_run = [&workspace]() -> const RunRecord& { return *workspace.get_selection().get_run(); };

  connect_action(actions.run, [&] { start_run(workspace); });
  connect_action(actions.sample_run, [&] { start_sample_run(workspace); });
  connect_action(actions.sweep, [&] { show_sweep_dialog(&window, workspace); });
  connect_action(actions.stop, [&] {
    // Cancel Slurm sweeps only if no local job is running, so one click cannot also discard hours of cluster time.
    if (workspace.get_job_runner().is_busy()) {
      workspace.get_job_runner().cancel_all();
    } else {
      workspace.get_slurm_monitor().cancel_sweeps();
    }
  });
  connect_action(actions.resume, [&, get_selected_run] { start_resume(workspace, get_selected_run().id); });
  connect_action(actions.evaluate,
                 [&, get_selected_run] { show_evaluation_dialog(window, workspace, get_selected_run()); });
  connect_action(actions.run_ablation, [&, get_selected_run] { start_ablation(workspace, get_selected_run().id); });
  connect_action(actions.measure_speed,
                 [&, get_selected_run] { start_speed_benchmark(workspace, get_selected_run().id); });
  connect_action(actions.reuse_recipe, [&, get_selected_run] { reuse_recipe(workspace, get_selected_run()); });
  connect_action(actions.edit_notes,
                 [&, get_selected_run] { show_notes_dialog(window, workspace, get_selected_run()); });
  connect_action(actions.duplicate_run,
                 [&, get_selected_run] { start_run_duplication(workspace, get_selected_run().id); });
  connect_action(actions.delete_run,
                 [&, get_selected_run] { show_delete_dialog(window, workspace, get_selected_run()); });
}

}  // namespace espalier::gui
