#include <gtest/gtest.h>

#include <QApplication>

#include "app/gui/common/settings.h"
#include "tests/support/fixtures.h"

int main(int argc, char** argv) {
  const espalier::test::ScratchDirectory home;
  qputenv("HOME", home.path().c_str());
  qputenv("XDG_CONFIG_HOME", (home / "config").c_str());
  qputenv("HF_HOME", (home / "hub").c_str());
  qputenv("HF_HUB_OFFLINE", "1");
  qputenv("QT_QPA_PLATFORM", "offscreen");
  qunsetenv("QT_QPA_PLATFORMTHEME");

  testing::InitGoogleTest(&argc, argv);
  const QApplication application(argc, argv);
  espalier::gui::configure_application();
  return RUN_ALL_TESTS();
}
