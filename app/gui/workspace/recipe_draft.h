#pragma once

#include <QObject>

#include "core/config/recipe.h"

class QUndoStack;

namespace espalier::gui {

/// The recipe that Run applies, with undo history. The recipe panel and the views edit and observe this one value.
class RecipeDraft : public QObject {
  Q_OBJECT

 public:
  RecipeDraft();

  const Recipe& value() const { return value_; }
  QUndoStack& get_undo_stack() const { return *undo_stack_; }

  /// Pushes one undo step, unless `recipe` is unchanged. `description` is appended to "Undo" in the menu.
  void push_edit(const Recipe& recipe, const QString& description);
  /// Like `push_edit`, but merges with the last step if it has the same `description`. For typing and dragging.
  void merge_edit(const Recipe& recipe, const QString& description);

 signals:
  void changed();

 private:
  class EditCommand;

  void set_value(const Recipe& recipe);

  Recipe value_;
  QUndoStack* undo_stack_;
};

}  // namespace espalier::gui
