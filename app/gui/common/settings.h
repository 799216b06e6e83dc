#pragma once

#include <QVariantMap>

class QMainWindow;

namespace espalier::gui {

/// Sets the application name (used by QSettings), the style, the icon and the saved theme.
void configure_application();

bool is_dark_theme_enabled();
/// Applies and saves the theme. If `is_dark` is false, the platform palette is used.
void set_dark_theme(bool is_dark);

// The main window's layout: the state of its docks and named splitters, and the inspector's visibility.

QVariantMap get_layout(const QMainWindow& window);
void apply_layout(QMainWindow& window, const QVariantMap& layout);

/// Stores the layout and the window geometry in QSettings.
void save_layout(const QMainWindow& window);
void restore_layout(QMainWindow& window);

}  // namespace espalier::gui
