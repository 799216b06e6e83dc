#pragma once

#include <ATen/ATen.h>
#include <ATen/core/Tensor.h>

#include <numbers>
#include <vector>

#include "core/models/sam/config.h"

/// Gather indices into a row-major grid of patches that is followed by one padding row, at index grid_size^2.
namespace espalier::sam {

/// Orders the patches by window.
at::Tensor make_window_partition_indices(std::int64_t grid_size, std::int64_t window_size);
/// The inverse of `make_window_partition_indices`.
at::Tensor make_window_unpartition_indices(std::int64_t grid_size, std::int64_t window_size);
/// The 3 x 3 neighborhood of each patch.
at::Tensor make_im2col_indices(std::int64_t grid_size);

/// Returns [grid_size^2, 2]: each patch's center as (x, y) in [0, 1].
at::Tensor compute_patch_centers(std::int64_t grid_size);

/// The label of a prompt point, as in Meta's ONNX decoder.
enum PointLabel : std::int64_t { kPadding = -1, kBackground, kForeground, kTopLeft, kBottomRight };

/// Segment Anything's forward pass, generic over the operation set `Ops`: inference, calibration, reconstruction or
/// ONNX export. Activations are [patches or tokens, channels], and convolutions are lowered to linear layers.
template <typename Ops>
class Graph {
 public:
  using Value = Ops::Value;

  struct DecoderOutput {
    Value logits;      ///< [4, 4 * grid_size, 4 * grid_size]. Index 0 is the single-mask output.
    Value iou_scores;  ///< [4], the predicted IoUs.
  };

  Graph(const ModelConfig& config, Ops& ops) : config_(config), ops_(ops) {}

  /// `pixels` is normalized, [3, height, width].
  Value encode_image(const Value& pixels) {
    Value hidden_states = embed_patches(pixels);
    for (const Sublayer& sublayer : config_.encoder) hidden_states = forward_encoder_sublayer(sublayer, hidden_states);
    return hidden_states;
  }

  Value embed_patches(const Value& pixels) {
    const Value patch_grid =
        ops_.reshape(pixels, {3, config_.grid_size, config_.patch_size, config_.grid_size, config_.patch_size});
    const Value patches = ops_.reshape(ops_.permute(patch_grid, {1, 3, 0, 2, 4}), {get_patch_count(), -1});
    return ops_.add(ops_.linear(names::kPatchEmbedding, patches),
                    ops_.reshape(ops_.get_parameter(names::kPositionEmbedding), {get_patch_count(), -1}));
  }

  Value normalize_input(const Sublayer& sublayer, const Value& hidden_states) {
    return sublayer.kind == SublayerKind::neck
               ? hidden_states
               : ops_.layer_norm(sublayer.norm_module, hidden_states, config_.encoder_epsilon);
  }

  Value forward_encoder_sublayer(const Sublayer& sublayer, const Value& hidden_states) {
    const Value output = forward_sublayer(sublayer, {normalize_input(sublayer, hidden_states)}, config_.grid_size);
    return sublayer.kind == SublayerKind::neck ? output : ops_.add(hidden_states, output);
  }

  /// `points` is [count, 2], in pixels of the encoder's input, and `labels` is [count].
  DecoderOutput decode_masks(const Value& embedding, const Value& points, const Value& labels) {
    const Value prompt = ops_.concat(
        {ops_.get_parameter(names::kIouToken), ops_.get_parameter(names::kMaskTokens), embed_points(points, labels)},
        0);
    const Value positional_encoding =
        compute_fourier_features(ops_.make_constant(compute_patch_centers(config_.grid_size)));
    Value tokens = prompt;
    Value image = ops_.add(embedding, ops_.get_parameter(names::kNoMaskEmbedding));
    for (const Sublayer& sublayer : config_.decoder) {
      const auto update = [&](Value& hidden_states, const std::vector<Value>& inputs) {
        const Value output = forward_sublayer(sublayer, inputs, config_.grid_size);
        const bool is_first = &sublayer == &config_.decoder.front();
        const double epsilon = &sublayer == &config_.decoder.back() ? kFinalNormEpsilon : config_.decoder_epsilon;
        hidden_states =
            ops_.layer_norm(sublayer.norm_module, is_first ? output : ops_.add(hidden_states, output), epsilon);
      };
      const Value encoded_tokens = &sublayer == &config_.decoder.front() ? tokens : ops_.add(tokens, prompt);
      if (sublayer.kind == SublayerKind::mlp) {
        update(tokens, {tokens});
      } else if (sublayer.attention_kind == AttentionKind::token_self) {
        update(tokens, {encoded_tokens, encoded_tokens, tokens});
      } else if (sublayer.attention_kind == AttentionKind::token_to_image) {
        update(tokens, {encoded_tokens, ops_.add_positional_encoding(image, positional_encoding), image});
      } else {
        update(image, {ops_.add_positional_encoding(image, positional_encoding), encoded_tokens, tokens});
      }
    }
    return {predict_masks(tokens, image),
            ops_.reshape(forward_mlp_head(names::kIouHead, ops_.slice(tokens, 0, 0, 1)), {-1})};
  }

  /// A decoder attention has three `inputs`, any other sublayer one. `grid_size` is the input's patches per side.
  Value forward_sublayer(const Sublayer& sublayer, const std::vector<Value>& inputs, std::int64_t grid_size) {
    ops_.begin_sublayer(sublayer, inputs);
    if (sublayer.kind == SublayerKind::mlp) return forward_mlp(sublayer, inputs[0]);
    if (sublayer.kind == SublayerKind::neck) return forward_neck(sublayer, inputs[0], grid_size);
    const Value context = sublayer.in_encoder ? forward_window_attention(sublayer, inputs[0], grid_size)
                                              : forward_decoder_attention(sublayer, inputs);
    return ops_.linear(sublayer.layers.back().module, context);
  }

 private:
  static constexpr double kFinalNormEpsilon = 1e-5;
  static constexpr double kConvNormEpsilon = 1e-6;

  std::int64_t get_patch_count() const { return config_.grid_size * config_.grid_size; }
  Value make_scalar(double value) { return ops_.make_constant(at::scalar_tensor(value, at::kFloat)); }
  Value gather_rows(const Value& rows, const at::Tensor& indices) {
    return ops_.gather_rows(rows, ops_.make_constant(indices));
  }

  Value forward_mlp(const Sublayer& sublayer, const Value& input) {
    return ops_.map_row_chunks(input, [&](const Value& rows) {
      const Value hidden = ops_.linear(sublayer.layers[0].module, rows);
      return ops_.linear(sublayer.layers[1].module, sublayer.in_encoder ? ops_.gelu(hidden) : ops_.relu(hidden));
    });
  }

  Value forward_neck(const Sublayer& sublayer, const Value& input, std::int64_t grid_size) {
    const Value projected = ops_.layer_norm(sublayer.module + ".layer_norm1",
                                            ops_.linear(sublayer.layers[0].module, input), kConvNormEpsilon);
    const Value padded = ops_.concat({projected, ops_.make_constant(at::zeros({1, config_.embedding_dim}))}, 0);
    const Value unfolded =
        ops_.reshape(gather_rows(padded, make_im2col_indices(grid_size)), {grid_size * grid_size, -1});
    return ops_.layer_norm(sublayer.module + ".layer_norm2", ops_.linear(sublayer.layers[1].module, unfolded),
                           kConvNormEpsilon);
  }

  /// Meta's implementation pads before the qkv projection. The projected padding is constant, so padding afterwards
  /// saves a fifth of the work.
  Value forward_window_attention(const Sublayer& sublayer, const Value& input, std::int64_t grid_size) {
    const std::int64_t hidden_size = sublayer.layers.back().columns;
    const bool has_windows = sublayer.window_size != grid_size;
    Value qkv = ops_.linear(sublayer.layers[0].module, input);
    if (has_windows)
      qkv = gather_rows(ops_.concat({qkv, ops_.get_padding(sublayer)}, 0),
                        make_window_partition_indices(grid_size, sublayer.window_size));
    qkv = ops_.reshape(
        qkv, {-1, sublayer.window_size * sublayer.window_size, 3 * sublayer.num_heads, sublayer.get_head_dim()});
    const auto slice_operand = [&](int index) {
      return ops_.slice(qkv, 2, index * sublayer.num_heads, (index + 1) * sublayer.num_heads);
    };
    const Value context = ops_.reshape(
        ops_.compute_attention(sublayer, slice_operand(0), slice_operand(1), slice_operand(2)), {-1, hidden_size});
    return has_windows ? gather_rows(context, make_window_unpartition_indices(grid_size, sublayer.window_size))
                       : context;
  }

  Value forward_decoder_attention(const Sublayer& sublayer, const std::vector<Value>& inputs) {
    std::vector<Value> operands;
    operands.reserve(inputs.size());
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      operands.push_back(ops_.reshape(ops_.linear(sublayer.layers[index].module, inputs[index]),
                                      {1, -1, sublayer.num_heads, sublayer.get_head_dim()}));
    }
    return ops_.reshape(ops_.compute_attention(sublayer, operands[0], operands[1], operands[2]),
                        {-1, sublayer.layers.back().columns});
  }

  /// `coordinates` is [count, 2], in [0, 1].
  Value compute_fourier_features(const Value& coordinates) {
    const Value centered = ops_.add(ops_.multiply(coordinates, make_scalar(2)), make_scalar(-1));
    const Value angles = ops_.multiply(ops_.matmul(centered, ops_.get_parameter(names::kFourierFrequencies)),
                                       make_scalar(2 * std::numbers::pi));
    return ops_.concat({ops_.sin(angles), ops_.cos(angles)}, 1);
  }

  /// `kPadding` (-1) indexes the last row of both lookup tables.
  Value embed_points(const Value& points, const Value& labels) {
    std::vector<Value> label_embeddings;
    for (int label = kBackground; label <= kBottomRight; ++label) {
      label_embeddings.push_back(ops_.get_parameter(names::kPointEmbeddingPrefix + std::to_string(label) + ".weight"));
    }
    label_embeddings.push_back(ops_.get_parameter(names::kNotAPointEmbedding));
    const Value has_coordinates =
        ops_.gather_rows(ops_.make_constant(at::tensor({1.F, 1.F, 1.F, 1.F, 0.F}).unsqueeze(1)), labels);
    const Value coordinates = ops_.multiply(ops_.add(points, make_scalar(0.5)),
                                            make_scalar(1 / static_cast<double>(config_.get_image_size())));
    return ops_.add(ops_.multiply(compute_fourier_features(coordinates), has_coordinates),
                    ops_.gather_rows(ops_.concat(label_embeddings, 0), labels));
  }

  Value forward_mlp_head(const std::string& module, const Value& token) {
    const Value hidden = ops_.relu(ops_.linear(module + ".proj_in", token));
    return ops_.linear(module + ".proj_out", ops_.relu(ops_.linear(module + ".layers.0", hidden)));
  }

  /// Each upscaling expands a row into four. The pixel shuffle is deferred to the end, where there are few channels.
  Value predict_masks(const Value& tokens, const Value& image) {
    const std::int64_t grid_size = config_.grid_size;
    const Value upscaled_2x = ops_.reshape(ops_.linear(names::kUpscaleConv1, image), {4 * get_patch_count(), -1});
    const Value activated = ops_.gelu(ops_.layer_norm(names::kUpscaleNorm, upscaled_2x, kConvNormEpsilon));
    const Value upscaled_4x =
        ops_.reshape(ops_.gelu(ops_.linear(names::kUpscaleConv2, activated)), {16 * get_patch_count(), -1});
    std::vector<Value> hypernetwork_outputs;
    hypernetwork_outputs.reserve(ModelConfig::kMaskCount);
    for (int mask_index = 0; mask_index < ModelConfig::kMaskCount; ++mask_index) {
      hypernetwork_outputs.push_back(forward_mlp_head(names::kHypernetworkPrefix + std::to_string(mask_index),
                                                      ops_.slice(tokens, 0, mask_index + 1, mask_index + 2)));
    }
    const Value logits = ops_.matmul(ops_.concat(hypernetwork_outputs, 0), ops_.permute(upscaled_4x, {1, 0}));
    const Value nested = ops_.reshape(logits, {ModelConfig::kMaskCount, grid_size, grid_size, 2, 2, 2, 2});
    return ops_.reshape(ops_.permute(nested, {0, 1, 3, 5, 2, 4, 6}),
                        {ModelConfig::kMaskCount, 4 * grid_size, 4 * grid_size});
  }

  const ModelConfig& config_;
  Ops& ops_;
};

}  // namespace espalier::sam
