#include "app/gui/workspace/recipe_draft.h"

#include <QUndoStack>

namespace espalier::gui {

class RecipeDraft::EditCommand : public QUndoCommand {
 public:
  EditCommand(RecipeDraft& draft, Recipe after, const QString& description, bool is_mergeable)
      : QUndoCommand(description),
        draft_(draft),
        before_(draft.value()),
        after_(std::move(after)),
        is_mergeable_(is_mergeable) {}

  void undo() override { draft_.set_value(before_); }
  void redo() override { draft_.set_value(after_); }
  int id() const override { return 0; }

  bool mergeWith(const QUndoCommand* command) override {
    const auto& next = static_cast<const EditCommand&>(*command);
    if (!next.is_mergeable_ || next.text() != text()) return false;
    after_ = next.after_;
    setObsolete(after_ == before_);
    return true;
  }

 private:
  RecipeDraft& draft_;
  Recipe before_;
  Recipe after_;
  bool is_mergeable_;
};

RecipeDraft::RecipeDraft() : value_(apply_default_compression({})), undo_stack_(new QUndoStack(this)) {}

void RecipeDraft::push_edit(const Recipe& recipe, const QString& description) {
  if (recipe != value_) undo_stack_->push(new EditCommand(*this, recipe, description, false));
}

void RecipeDraft::merge_edit(const Recipe& recipe, const QString& description) {
  if (recipe != value_) undo_stack_->push(new EditCommand(*this, recipe, description, true));
}

void RecipeDraft::set_value(const Recipe& recipe) {
  value_ = recipe;
  emit changed();
}

}  // namespace espalier::gui
