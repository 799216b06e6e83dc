#pragma once

#include <memory>
#include <optional>

#include "core/api/engine.h"
#include "core/datasets/coco.h"

/// The engine API for interactive mask prediction.
namespace espalier::engine {

/// Rejects a prompt that is empty, has an inverted box, or lies outside an image of `width` x `height`.
void validate_prompt(const Prompt& prompt, int width, int height);

/// Predicts masks for one image at a time. Usable from any thread, but not concurrently.
class Segmenter {
 public:
  /// Loads `model` as stored: an unquantized checkpoint or a packed export.
  Segmenter(const ModelSource& model, const std::string& device, const Job& job);
  Segmenter(const ModelSource& model, const Project& project, const RunRecord& run, const std::string& device,
            const Job& job);
  Segmenter(Segmenter&&) noexcept;
  ~Segmenter();

  /// Runs the image encoder, which takes seconds on a CPU.
  void set_image(const Image& image, const Job& job);
  /// Takes milliseconds. The mask has the size of the image.
  Mask predict_mask(const Prompt& prompt) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace espalier::engine
