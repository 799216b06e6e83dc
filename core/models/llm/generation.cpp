#include "core/models/llm/generation.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <bit>
#include <ranges>

#include "core/backend/tensor_transfer.h"
#include "core/common/job.h"
#include "core/tokenizer/chat.h"
#include "core/tokenizer/tokenizer_files.h"

namespace espalier {
namespace {

/// Reserved for the logits, kernel workspaces and allocator fragmentation.
constexpr std::int64_t kGpuHeadroomBytes = std::int64_t{1} << 30;
constexpr std::int64_t kMinGpuBatchSize = 4;

/// The bytes available for the KV cache on a GPU with `memory_bytes`.
std::int64_t compute_kv_cache_budget(const Model& model, const Backend& backend, std::int64_t memory_bytes) {
  return memory_bytes / 8 * 7 - std::min(kGpuHeadroomBytes, memory_bytes / 8) - compute_resident_bytes(model, backend);
}

/// Returns nullopt if the format has tokens outside the vocabulary, or if no message fits in `sequence_length`.
std::optional<ChatFormat> find_usable_chat_format(const Model& model, const Tokenizer& tokenizer,
                                                  std::int64_t sequence_length, const Job& job) {
  std::optional<ChatFormat> format = infer_chat_format(tokenizer, model.get_checkpoint().get_directory(), job);
  if (!format || !ChatWriter::fits_sequence(*format, sequence_length)) return std::nullopt;
  const auto is_unknown = [&](TokenId id) { return id >= model.get_config().vocab_size; };
  for (const auto* tokens : {&format->prefix, &format->after_user, &format->after_assistant}) {
    if (std::ranges::any_of(*tokens, is_unknown)) return std::nullopt;
  }
  std::erase_if(format->stop_tokens, is_unknown);
  return format;
}

/// Applies the chat format to the sampled tokens of a batch.
class ChatSampler {
 public:
  ChatSampler(const ChatFormat& format, std::int64_t batch_size, std::int64_t sequence_length, at::Device device)
      : writers_(batch_size, ChatWriter(format, sequence_length)),
        stop_tokens_(at::tensor(format.stop_tokens, at::kInt).to(device, at::kLong)) {}

  /// `sampled` is i32 [batch size, 1].
  at::Tensor append_tokens(const at::Tensor& sampled) {
    const at::Tensor tokens = sampled.to(at::kCPU, at::kInt, /*non_blocking=*/false, /*copy=*/true);
    auto* token = tokens.data_ptr<TokenId>();
    for (ChatWriter& writer : writers_) {
      *token = writer.advance(*token);
      ++token;
    }
    return tokens;
  }

  void forbid_empty_messages(const at::Tensor& logits) const {
    for (std::int64_t row = 0; row < std::ssize(writers_); ++row) {
      if (writers_[row].is_at_message_start()) logits[row].index_fill_(0, stop_tokens_, -INFINITY);
    }
  }

 private:
  std::vector<ChatWriter> writers_;
  at::Tensor stop_tokens_;
};

}  // namespace

IncrementalDecoder::IncrementalDecoder(const Decoder& decoder, Embedding embedding, const BlockLoader& load_block,
                                       LmHead lm_head)
    : embedding_(std::move(embedding)), lm_head_(std::move(lm_head)) {
  for (int index = 0; index < decoder.get_config().get_block_count(); ++index) {
    blocks_.push_back(load_block(index, &state_));
    decoder.get_backend().throw_if_stopped();
  }
}

void IncrementalDecoder::decode_step(const at::Tensor& token_ids) {
  BlockState block_state = embedding_(token_ids, state_.position);
  for (const DecoderBlock& block : blocks_) block.forward(block_state);
  hidden_states_ = block_state.get_hidden_states();
  ++state_.position;
}

at::Tensor sample_tokens(const at::Tensor& logits, const at::Tensor& uniform_samples) {
  const at::Tensor cumulative = at::softmax(logits, 1).cumsum_(1);
  return at::searchsorted(cumulative, uniform_samples * cumulative.slice(1, -1), /*out_int32=*/true, /*right=*/true)
      .clamp_max_(logits.size(1) - 1);
}

std::int64_t compute_kv_cache_bytes(const ModelConfig& config, const Backend& backend, std::int64_t sequence_length) {
  const auto element_size = static_cast<std::int64_t>(c10::elementSize(backend.compute_dtype));
  std::int64_t key_dim = 0;

  std::int64_t recurrent_size = 0;
  for (const BlockSpec& block : config.blocks) {
    if (const AttentionSpec* attention = block.find_attention()) {
      if (attention->layout != AttentionSpec::Layout::queries_only)
        key_dim += attention->num_key_value_heads * attention->head_dim;
    } else if (const auto* delta_net = block.find_operation<DeltaNetSpec>()) {
      recurrent_size += delta_net->num_value_heads * delta_net->key_head_dim * delta_net->value_head_dim +
                        delta_net->convolution.shape.front() * delta_net->convolution.shape.back();
    } else if (const auto* mixer = block.find_operation<ShortConvolutionSpec>()) {
      recurrent_size += mixer->convolution.shape.front() * mixer->convolution.shape.back();
    }
  }
  return 2 * element_size * key_dim * sequence_length + std::int64_t{sizeof(float)} * recurrent_size;
}

std::int64_t compute_resident_bytes(const Model& model, const Backend& backend) {
  const ModelConfig& config = model.get_config();
  const at::ScalarType dtype = to_scalar_type(model.get_dtype());
  // A GPU needs no packed copy of weights that are in `compute_dtype`. A tied lm_head is loaded a second time.
  const std::size_t copy_bytes =
      backend.is_gpu() && dtype == backend.compute_dtype ? 0 : c10::elementSize(backend.compute_dtype);
  const std::int64_t tied_count =
      model.get_lm_head_name() == model.get_embedding_name() ? config.vocab_size * config.embedding_dim : 0;
  const std::int64_t loaded_count = model.get_parameter_count() - model.get_mapped_parameter_count();
  return (loaded_count + tied_count) * static_cast<std::int64_t>(c10::elementSize(dtype)) +
         loaded_count * static_cast<std::int64_t>(copy_bytes);
}

std::int64_t compute_generation_batch_size(const Model& model, const Backend& backend, std::int64_t sequence_length) {
  constexpr std::int64_t kCpuBudgetBytes = std::int64_t{2} << 30;
  const std::int64_t budget_bytes =
      backend.is_gpu() ? compute_kv_cache_budget(model, backend, get_free_memory(backend.device)) : kCpuBudgetBytes;
  // A power of two, so that a small change in free memory does not change the batches, and thus the generated tokens.
  const std::int64_t batch_size =
      std::max<std::int64_t>(1, budget_bytes / compute_kv_cache_bytes(model.get_config(), backend, sequence_length));
  return backend.is_gpu() ? static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(batch_size)))
                          : batch_size;
}

bool can_generate(const Model& model, std::optional<std::int64_t> gpu_capacity, std::int64_t sequence_length) {
  constexpr std::int64_t kMaxCpuParameters = 400'000'000;
  if (!gpu_capacity) return model.get_parameter_count() <= kMaxCpuParameters;
  const Backend gpu{at::kCUDA, at::kBFloat16};
  return compute_kv_cache_budget(model, gpu, *gpu_capacity) >=
         kMinGpuBatchSize * compute_kv_cache_bytes(model.get_config(), gpu, sequence_length);
}

TokenId find_start_token(const Model& model, const Tokenizer& tokenizer) {
  std::vector<std::optional<std::int64_t>> candidates{model.get_config().bos_token_id, tokenizer.get_bos_token(),
                                                      tokenizer.find_special_token("bos_token")};
  // Qwen's chat models stop at <|im_end|> first, and end a document with the last of their stop tokens.
  candidates.append_range(text::read_stop_tokens(model.get_checkpoint().get_directory()) | std::views::reverse);
  candidates.emplace_back(tokenizer.find_special_token("eos_token"));
  candidates.append_range(tokenizer.encode("\n"));
  for (const std::optional<std::int64_t> id : candidates) {
    if (id && *id < model.get_config().vocab_size) return static_cast<TokenId>(*id);
  }
  throw InputError("cannot generate calibration data: the model has no BOS or EOS token. Specify a calibration text");
}

at::Tensor generate_sequences(const Model& model, const Backend& backend, std::int64_t sequence_count,
                              std::int64_t sequence_length, std::uint64_t seed, const Job& job) {
  ProgressMeter meter(job, static_cast<double>(sequence_count * (sequence_length - 1)));
  meter.begin_step("generating calibration text");

  const Tokenizer tokenizer(model.get_checkpoint().get_directory());
  const std::optional<ChatFormat> format = find_usable_chat_format(model, tokenizer, sequence_length, job);
  const std::int64_t batch_size = compute_generation_batch_size(model, backend, sequence_length);
  const Decoder decoder(model, backend, sequence_length);
  const auto load_block = [&](int index, const DecodeState* state) { return decoder.load_block(index, state); };
  IncrementalDecoder incremental_decoder(decoder, decoder.load_embedding(), load_block, decoder.load_lm_head());

  const at::Tensor uniform_samples =
      at::rand({sequence_count, sequence_length}, at::make_generator<at::CPUGeneratorImpl>(seed)).to(backend.device);
  const at::Tensor sequences = at::full({sequence_count, sequence_length}, find_start_token(model, tokenizer),
                                        backend.get_float_options().dtype(at::kInt));

  for (std::int64_t batch_start = 0; batch_start < sequence_count; batch_start += batch_size) {
    const at::Tensor batch = sequences.slice(0, batch_start, batch_start + batch_size);
    incremental_decoder.reset_state(sequence_length);
    std::optional<ChatSampler> chat_sampler;
    if (format) {
      chat_sampler.emplace(*format, batch.size(0), sequence_length, backend.device);
      if (!format->prefix.empty()) batch.narrow(1, 0, 1).copy_(chat_sampler->append_tokens(batch.narrow(1, 0, 1)));
    }
    for (std::int64_t position = 0; position + 1 < sequence_length; ++position) {
      incremental_decoder.decode_step(batch.narrow(1, position, 1));
      const at::Tensor batch_uniform_samples =
          uniform_samples.narrow(0, batch_start, batch.size(0)).narrow(1, position, 1);
      const at::Tensor logits = incremental_decoder.compute_logits();
      if (chat_sampler) chat_sampler->forbid_empty_messages(logits);
      const at::Tensor sampled = sample_tokens(logits, batch_uniform_samples);
      batch.narrow(1, position + 1, 1).copy_(chat_sampler ? chat_sampler->append_tokens(sampled) : sampled);
      meter.advance_progress(static_cast<double>(batch.size(0)));
    }
  }
  return sequences.cpu();
}

}  // namespace espalier
