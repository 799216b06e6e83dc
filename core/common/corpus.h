#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace espalier {

struct Conversation {
  /// A JSON object with the arguments of transformers' apply_chat_template: "messages", and others such as "tools".
  std::string arguments;
  /// For an instruction record: its fields as plain text, used if the model has no chat template.
  std::string plain_text;

  bool operator==(const Conversation&) const = default;
};

/// A decoded dataset. `documents` are joined by a blank line and tokenized as one string, followed by `conversations`
/// rendered with the model's chat template, and then by `token_sequences` without their padding.
struct Corpus {
  std::string name;                    ///< Display name: the file's base name or the dataset's name.
  std::vector<std::string> documents;  ///< UTF-8, with LF line endings.
  bool is_sample_text = false;
  std::vector<Conversation> conversations;
  std::vector<std::vector<std::int32_t>> token_sequences;

  bool has_same_text(const Corpus& other) const {
    return documents == other.documents && conversations == other.conversations &&
           token_sequences == other.token_sequences;
  }
};

}  // namespace espalier
