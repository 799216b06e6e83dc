#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/common/corpus.h"
#include "core/common/job.h"
#include "core/tokenizer/tokenizer.h"

namespace espalier::text {

/// Renders each chat like transformers' apply_chat_template. Without a template, an instruction record yields its
/// `plain_text`, and any other chat throws InputError.
std::vector<std::string> render_chats(const std::filesystem::path& model_directory, std::span<const Conversation> chats,
                                      const Job& job);

}  // namespace espalier::text

namespace espalier {

/// The tokens that a model's chat template puts around the contents of messages.
struct ChatFormat {
  std::vector<TokenId> prefix;           ///< Before the first user message, with any default system prompt.
  std::vector<TokenId> after_user;       ///< Up to the start of the assistant's message.
  std::vector<TokenId> after_assistant;  ///< Up to the start of the next user message.
  std::vector<TokenId> stop_tokens;      ///< Sampling one of these ends a message.
};

/// Derives the format by rendering short chats. Returns nothing if the model has no template that separates turns.
std::optional<ChatFormat> infer_chat_format(const Tokenizer& tokenizer, const std::filesystem::path& model_directory,
                                            const Job& job);

/// The state of one generated chat: the model samples the messages of both roles, and `format` supplies the separators.
class ChatWriter {
 public:
  /// `format` must outlive the object.
  ChatWriter(const ChatFormat& format, std::size_t sequence_length);

  /// Whether `format.prefix` and `format.after_user` together take at most 3/4 of `sequence_length`.
  static bool fits_sequence(const ChatFormat& format, std::size_t sequence_length);

  /// Whether the next token begins a message, where a stop token must not be sampled.
  bool is_at_message_start() const { return pending_.empty() && message_length_ == 0; }
  /// Returns the next token of the sequence: `sampled`, or a template token that replaces it.
  TokenId advance(TokenId sampled);

 private:
  const ChatFormat* format_;
  std::span<const TokenId> pending_;
  std::size_t max_user_length_;
  std::size_t message_length_ = 0;
  bool is_user_ = true;
};

}  // namespace espalier
