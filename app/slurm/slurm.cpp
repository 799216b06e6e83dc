#include "app/slurm/slurm.h"

#include <QProcess>
#include <QRegularExpression>
#include <QStandardPaths>

#include "core/common/errors.h"

namespace espalier::slurm {
namespace {

constexpr int kTimeoutMilliseconds = 120'000;

QString run_command(const QString& program, const QStringList& arguments, const QByteArray& input = {}) {
  QProcess process;
  // These variables set default filters, which would hide the array's tasks.
  QProcessEnvironment environment = QProcessEnvironment::systemEnvironment();
  for (const QString& key : environment.keys()) {
    if (key.startsWith("SQUEUE_") || key.startsWith("SCANCEL_")) environment.remove(key);
  }
  process.setProcessEnvironment(environment);
  process.start(program, arguments);
  process.write(input);
  process.closeWriteChannel();
  if (!process.waitForFinished(kTimeoutMilliseconds)) {
    throw Error("Slurm's {} cannot be run: {}", program.toStdString(), process.errorString().toStdString());
  }
  if (process.exitStatus() != QProcess::NormalExit || process.exitCode() != 0) {
    throw Error("Slurm's {} failed: {}", program.toStdString(), process.readAllStandardError().trimmed().toStdString());
  }
  return QString::fromUtf8(process.readAllStandardOutput()).trimmed();
}

/// Returns the squeue and scancel options that select the array on the cluster that accepted it.
QStringList make_job_filter(const std::string& job_name, const std::string& submission) {
  QStringList options{"--name=" + QString::fromStdString(job_name)};
  const QString cluster = QString::fromStdString(submission).section(';', 1).trimmed();
  if (!cluster.isEmpty()) options.append("--clusters=" + cluster);
  return options;
}

QString join_options(const std::vector<std::string>& options) {
  QString joined;
  for (const std::string& option : options) joined += ' ' + QString::fromStdString(option);
  return joined;
}

/// Returns the limit on simultaneous tasks, such as "%2" for --array=0-9%2, or an empty string.
QString find_task_limit(const std::vector<std::string>& sbatch_options) {
  const QString options = " --array=" + qEnvironmentVariable("SBATCH_ARRAY_INX") + join_options(sbatch_options);
  QString limit;
  for (const auto& match : QRegularExpression(R"( (?:--array|-a)[= ]?[\d,:-]*(%\d+))").globalMatch(options))
    limit = match.captured(1);
  return limit;
}

}  // namespace

bool is_installed() {
  return !QStandardPaths::findExecutable("sbatch").isEmpty();
}

std::string submit_array(const std::string& job_name, std::size_t task_count, const std::string& command,
                         const std::filesystem::path& log_directory, const std::vector<std::string>& sbatch_options) {
  QStringList arguments{"--requeue"};
  for (const std::string& option : sbatch_options) arguments.append(QString::fromStdString(option));
  // These options come last, so that they override `sbatch_options`.
  const QString log_pattern = QString::fromStdString(log_directory).replace('%', "%%") + "/task-%a.log";
  arguments += {"--parsable",
                "--job-name=" + QString::fromStdString(job_name),
                QString("--array=0-%1").arg(task_count - 1) + find_task_limit(sbatch_options),
                "--output=" + log_pattern,
                "--error=" + log_pattern,
                "--open-mode=append"};
  return run_command("sbatch", arguments, QByteArray::fromStdString("#!/bin/sh\nexec " + command + "\n")).toStdString();
}

std::filesystem::path get_log_path(const std::filesystem::path& log_directory, std::size_t task_index) {
  return log_directory / fmt::format("task-{}.log", task_index);
}

bool requests_gpu(const std::vector<std::string>& sbatch_options) {
  QString options = " --gres=" + qEnvironmentVariable("SBATCH_GRES") + join_options(sbatch_options);
  for (const char* name : {"SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK"}) {
    if (!qEnvironmentVariableIsEmpty(name)) options += " --gpus=" + qEnvironmentVariable(name);
  }
  return options.contains(QRegularExpression(R"( (--gres[= ]\S*gpu(?!\S*:0\b)|(--gpus[a-z-]*[= ]|-G ?)(?!0\b)))"));
}

std::set<std::size_t> list_queued_tasks(const std::string& job_name, const std::string& submission) {
  std::set<std::size_t> tasks;
  const QString lines = run_command(
      "squeue", QStringList{"--noheader", "--all", "--array", "--format=%K"} + make_job_filter(job_name, submission));
  for (const QString& line : lines.split('\n')) {
    // With --clusters, the first line is the cluster's name.
    bool is_index = false;
    if (const std::size_t index = line.toULongLong(&is_index); is_index) tasks.insert(index);
  }
  return tasks;
}

std::vector<std::string> make_cancel_arguments(const std::string& job_name, const std::string& submission) {
  std::vector<std::string> arguments;
  for (const QString& option : make_job_filter(job_name, submission)) arguments.push_back(option.toStdString());
  return arguments;
}

void cancel_array(const std::string& job_name, const std::string& submission) {
  run_command("scancel", make_job_filter(job_name, submission));
}

}  // namespace espalier::slurm
