#include "core/api/segmenter.h"

#include <ATen/ATen.h>

#include "core/api/internal/stored_runs.h"
#include "core/backend/allocator.h"
#include "core/common/files.h"
#include "core/common/job.h"
#include "core/config/run_record.h"
#include "core/models/sam/predictor.h"
#include "core/pipeline/sam/run_storage.h"

namespace espalier::engine {
namespace {

class ProgressNetwork : public sam::TensorOps {
 public:
  using TensorOps::TensorOps;

  ProgressMeter* meter = nullptr;

  void begin_sublayer(const sam::Sublayer& /*sublayer*/, const std::vector<Value>& /*inputs*/) override {
    if (meter != nullptr) meter->advance_progress(1);
  }
};

}  // namespace

void validate_prompt(const Prompt& prompt, int width, int height) {
  if (!prompt.box && prompt.clicks.empty()) throw InputError("a prompt needs a box or a point");
  std::vector<Box> boxes;
  if (prompt.box) boxes.push_back(*prompt.box);
  for (const Click& click : prompt.clicks) boxes.push_back({click.x, click.y, click.x, click.y});
  for (const auto& [left, top, right, bottom] : boxes) {
    if (left > right || top > bottom) {
      throw InputError("box {},{},{},{} must go from its top left corner to its bottom right one", left, top, right,
                       bottom);
    }
    if (right < 0 || bottom < 0 || left > static_cast<float>(width) || top > static_cast<float>(height)) {
      throw InputError("{},{} is outside the image, which is {} x {} after EXIF rotation", left, top, width, height);
    }
  }
}

struct Segmenter::State {
  explicit State(const ModelSource& source) : model(source.path) {}

  void load_network(sam::StateDict loaded_tensors, bool is_quantized, const std::string& device) {
    tensors = std::move(loaded_tensors);
    const Backend backend = select_backend(device);
    network.emplace(is_quantized ? backend : backend.with_compute_dtype(at::kFloat), tensors);
  }

  sam::Model model;
  sam::StateDict tensors;
  std::optional<ProgressNetwork> network;
  std::optional<sam::Predictor> predictor;
};

Segmenter::Segmenter(const ModelSource& model, const std::string& device, const Job& job)
    : state_(std::make_unique<State>(model)) {
  state_->model.verify_and_hash(job);
  state_->load_network(state_->model.load_tensors(), state_->model.is_quantized(), device);
}

Segmenter::Segmenter(const ModelSource& model, const Project& project, const RunRecord& run, const std::string& device,
                     const Job& job)
    : state_(std::make_unique<State>(model)) {
  require_weights(run);
  require_same_model(state_->model.verify_and_hash(job), run);
  state_->load_network(sam::load_run_tensors(state_->model, project, run), /*is_quantized=*/true, device);
}

Segmenter::Segmenter(Segmenter&&) noexcept = default;
Segmenter::~Segmenter() = default;

void Segmenter::set_image(const Image& image, const Job& job) {
  const sam::ModelConfig& config = state_->model.get_config();
  ProgressNetwork& network = *state_->network;
  const AllocatorGuard allocator_guard(network.get_backend());
  ProgressMeter meter(job, static_cast<double>(config.encoder.size()));
  meter.begin_step("encoding the image");
  network.meter = &meter;
  state_->predictor.emplace(config, network, image);
  state_->model.get_checkpoint().require_unchanged();
}

Mask Segmenter::predict_mask(const Prompt& prompt) const {
  if (!state_->predictor) throw std::logic_error("no image is encoded");
  const c10::DeviceGuard device_guard(state_->network->get_backend().device);
  state_->network->meter = nullptr;
  return state_->model.get_checkpoint().read_unchanged([&] { return state_->predictor->predict_mask(prompt).mask; });
}

}  // namespace espalier::engine
