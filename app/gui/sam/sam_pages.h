#pragma once

class QWidget;

/// The Segment Anything views, connected to the workspace. They are idle while hidden or while another model kind is
/// active.
namespace espalier::gui {

class Workspace;

QWidget* make_keys_page(Workspace& workspace);
QWidget* make_attention_page(Workspace& workspace);
/// If a model is open but no run is selected, shows only the reference masks.
QWidget* make_segment_page(Workspace& workspace);
QWidget* make_quantizer_ranking(Workspace& workspace);

}  // namespace espalier::gui
