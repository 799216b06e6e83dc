#include <nlohmann/json.hpp>

#include "core/backend/allocator.h"
#include "core/common/json.h"
#include "core/evaluation/perplexity.h"
#include "core/models/llm/decoder.h"
#include "core/models/llm/generation.h"
#include "core/models/llm/model.h"
#include "tests/support/device_fixture.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"

namespace espalier::test {
namespace {

/// The linear groups of a Llama block.
enum LinearGroupIndex : std::size_t { kAttentionIn, kAttentionOut, kMlpIn, kMlpOut };

class ModelLoading : public testing::Test {
 protected:
  auto make_open_call(const char* config_overrides) {
    return [this, config_overrides] {
      nlohmann::json changed = config;
      changed.update(nlohmann::json::parse(config_overrides));
      scratch.write("config.json", changed.dump());
      return Model(scratch.path());
    };
  }

  ScratchDirectory scratch;
  nlohmann::json config = read_json_file(save_random_model(scratch.path()) / "config.json");
};

TEST_F(ModelLoading, RejectsUnsupportedConfigOptions) {
  EXPECT_THAT(make_open_call(R"({"model_type": "mamba"})"), throws_input_error("\"mamba\" is not supported"));
  EXPECT_THAT(make_open_call(R"({"rope_scaling": {"type": "spiral"}})"), throws_input_error("\"spiral\""));
  EXPECT_THAT(make_open_call(R"({"rope_parameters": {"rope_type": "spiral"}})"), throws_input_error("\"spiral\""));
  EXPECT_THAT(make_open_call(R"({"partial_rotary_factor": 0.5})"), throws_input_error("partial_rotary_factor"));
  EXPECT_THAT(make_open_call(R"({"hidden_act": "mish"})"), throws_input_error("\"mish\""));
  EXPECT_THAT(make_open_call(R"({"quantization_config": {}})"), throws_input_error("already quantized"));
}

TEST_F(ModelLoading, RejectsConfigInconsistentWithTensors) {
  EXPECT_THAT(make_open_call(R"({"num_hidden_layers": 3})"),
              throws_input_error("lacks model.layers.2.self_attn.q_proj"));
  EXPECT_THAT(make_open_call(R"({"intermediate_size": 128})"),
              throws_input_error("gate_proj.weight has the shape [160, 64]"));
  EXPECT_THAT(make_open_call(R"({"num_key_value_heads": 3})"), throws_input_error("3 key-value heads"));
  EXPECT_THAT(make_open_call(R"({"hidden_size": "wide"})"), throws_input_error("\"hidden_size\" cannot be"));
  EXPECT_THAT(make_open_call(R"({"num_attention_heads": 0})"), throws_input_error("must be from 1"));
}

TEST_F(ModelLoading, HashTracksWeightsAndConfigAndRejectsNan) {
  const std::string hash = make_open_call("{}")().verify_weights({});
  EXPECT_EQ(make_open_call(R"({"transformers_version": "9"})")().verify_weights({}), hash);
  EXPECT_NE(make_open_call(R"({"rope_theta": 500})")().verify_weights({}), hash);

  const auto overwrite_last_weight = [&](float value) {
    std::fstream file(scratch / "model.safetensors", std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(-4, std::ios::end).write(reinterpret_cast<const char*>(&value), sizeof value);
  };
  overwrite_last_weight(3);
  EXPECT_NE(make_open_call("{}")().verify_weights({}), hash);
  overwrite_last_weight(NAN);
  EXPECT_THAT([&] { Model(scratch.path()).verify_weights({}); }, throws_input_error("model.norm.weight contains NaN"));
}

class DecoderKernel : public DeviceTest {
 protected:
  /// Baseline forward pass, in fp32 on the CPU.
  at::Tensor compute_log_probabilities(const at::Tensor& sequences, double down_scale = 1) const {
    const Decoder decoder(model, {}, sequences.size(1));
    BlockState state = decoder.load_embedding()(sequences);
    for (int index = 0; index < model.get_config().get_block_count(); ++index) {
      DecoderBlock block = decoder.load_block(index);
      block.linear_groups[kMlpOut].linear.set_weight(block.linear_groups[kMlpOut].linear.get_weight() * down_scale);
      block.forward(state);
    }
    return to_cpu_double(decoder.load_lm_head()(state.get_hidden_states())).slice(1, 0, -1).log_softmax(2);
  }
  static at::Tensor compute_losses(const at::Tensor& predictions, const at::Tensor& sequences) {
    return -predictions.gather(2, sequences.slice(1, 1).unsqueeze(2).to(at::kLong));
  }

  ScratchDirectory scratch;
  Model model{save_random_model(scratch.path(), {.dtype = "float16"})};
};
RUN_ON_EACH_DEVICE(DecoderKernel);

TEST_P(DecoderKernel, EvaluationMetricsMatchDefinitions) {
  const at::Tensor sequences = at::randint(256, {20, 64}, generator, at::kInt);
  const Decoder decoder(model, backend, 64);
  const auto halve_down_proj = [&](int block, const LinearGroupSpec& layout) {
    const std::size_t group =
        model.get_config().blocks[block].find_projection(layout.projections[0].label)->group_index;
    return decoder.load_block(block).linear_groups[group].linear.get_weight() * (group == kMlpOut ? 0.5 : 1);
  };
  const EvaluationResult scores = evaluate_sequences(model, backend, sequences, CompressedModel{halve_down_proj}, {});
  const Evaluation& actual = scores.evaluation;

  const at::Tensor reference = compute_log_probabilities(sequences);
  const at::Tensor changed = compute_log_probabilities(sequences, 0.5);
  const at::Tensor divergences = (reference.exp() * (reference - changed)).sum(2);
  const MetricValue& perplexity = actual.at(metrics::kPerplexity);
  const MetricValue& kl = actual.at(metrics::kKl);
  EXPECT_NEAR(perplexity.value / compute_losses(changed, sequences).mean().exp().item<double>(), 1, 1e-3);
  EXPECT_NEAR(perplexity.reference.value() / compute_losses(reference, sequences).mean().exp().item<double>(), 1, 1e-3);
  EXPECT_NEAR(kl.value / divergences.mean().item<double>(), 1, 5e-3);
  EXPECT_NEAR(kl.tail.value() / divergences.quantile(0.99).item<double>(), 1, 3e-2);
  EXPECT_NEAR(actual.at(metrics::kTop1Agreement).value,
              to_cpu_double(reference.argmax(2) == changed.argmax(2)).mean().item<double>(), 1e-2);
  const auto compute_standard_error = [](const at::Tensor& per_token) {
    return per_token.reshape({20, -1}).mean(1).std().item<double>() / std::sqrt(20);
  };
  EXPECT_NEAR(kl.standard_error.value() / compute_standard_error(divergences), 1, 2e-2);
  EXPECT_NEAR(perplexity.standard_error.value() / compute_standard_error(compute_losses(changed, sequences)), 1, 2e-2);
  EXPECT_LT(compute_relative_difference(scores.token_metrics[kDivergence], divergences), 2e-2);
  EXPECT_EQ(scores.output_errors.at("model.layers.0.mlp.up_proj"), 0);
  EXPECT_GT(scores.output_errors.at("model.layers.0.mlp.down_proj"), 0);
  EXPECT_GT(scores.output_errors.at("model.layers.1.mlp.up_proj"), 0);
  EXPECT_EQ(evaluate_sequences(model, backend, sequences, {}, {}).evaluation.find_metric(metrics::kKl), std::nullopt);
}

TEST_P(DecoderKernel, BackwardMatchesFiniteDifferences) {
  const at::NoTF32Guard full_precision;
  const AllocatorGuard allocator_guard(backend);
  const Decoder decoder(model, backend.with_compute_dtype(at::kFloat), 16);
  const LmHead lm_head = decoder.load_lm_head();
  const DecoderBlock block = decoder.load_block(0);
  const at::Tensor block_input = randn({2, 16, 64});
  const at::Tensor direction = randn({2, 16, 64}) / 300;
  const at::Tensor logits_gradient = randn({32, 256});
  const auto compute_block_output = [&](const at::Tensor& hidden_states) {
    BlockState state{{hidden_states.clone()}};
    block.forward(state);
    return state.get_hidden_states().flatten(0, 1);
  };
  const auto compute_loss = [&](const at::Tensor& hidden_states) {
    return to_cpu_double(lm_head(compute_block_output(hidden_states)) * logits_gradient).sum().item<double>();
  };

  BlockState gradient{{backpropagate(lm_head, compute_block_output(block_input), [&](const at::Tensor&) {
                         return logits_gradient.clone();
                       }).view_as(block_input)}};
  std::vector<std::size_t> visited;
  backpropagate(block, {{block_input}}, gradient,
                [&](std::size_t group, const BlockState&, const at::Tensor&) { visited.push_back(group); });
  const at::Tensor& input_gradient = gradient.get_hidden_states();
  EXPECT_NEAR((input_gradient * direction).sum().item<double>(),
              (compute_loss(block_input + direction) - compute_loss(block_input - direction)) / 2,
              3e-5 * input_gradient.norm().item<double>());
  EXPECT_THAT(visited, testing::ElementsAre(kMlpOut, kMlpIn, kAttentionOut, kAttentionIn));
}

TEST_P(DecoderKernel, GenerationIsSeededAndSamplesFromModel) {
  const at::Tensor sequences = generate_sequences(model, backend, 48, 64, 5, {});
  EXPECT_TRUE(sequences.equal(generate_sequences(model, backend, 48, 64, 5, {})));
  EXPECT_FALSE(sequences[0].equal(generate_sequences(model, backend, 1, 64, 6, {})[0]));

  // Mean loss equals the entropy only for samples from the model. Other text is about 1 nat higher here.
  const at::Tensor predictions = compute_log_probabilities(sequences);
  EXPECT_NEAR(compute_losses(predictions, sequences).mean().item<double>(),
              -(predictions.exp() * predictions).sum(2).mean().item<double>(), 0.08);
}

}  // namespace
}  // namespace espalier::test
