#include <QApplication>
#include <QCommandLineParser>

#include "app/gui/common/settings.h"
#include "app/gui/main_window.h"
#include "app/gui/workspace/workspace.h"

int main(int argc, char** argv) {
  const QApplication application(argc, argv);
  espalier::gui::configure_application();

  QCommandLineParser parser;
  parser.setApplicationDescription("Prune and quantize pretrained models. espalier-cli needs no display.");
  parser.addPositionalArgument("project", "A project to open.", "[PROJECT.h5]");
  parser.addHelpOption();
  parser.addVersionOption();
  parser.process(application);
  const QStringList project_paths = parser.positionalArguments();
  if (project_paths.size() > 1) parser.showHelp(2);

  espalier::gui::Workspace workspace;
  espalier::gui::MainWindow window(workspace);
  window.show();
  if (!project_paths.isEmpty()) workspace.open_project(project_paths.front());
  return QApplication::exec();
}
