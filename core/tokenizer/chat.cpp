#include "core/tokenizer/chat.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "core/common/json.h"
#include "core/common/python_script.h"
#include "core/tokenizer/tokenizer_files.h"

namespace espalier {
namespace {

using Tokens = std::vector<TokenId>;

/// A model that was not trained on user messages may never end one.
constexpr std::size_t kMaxUserTokens = 128;

/// One message for each character of `contents`, with alternating roles.
Conversation make_probe_chat(std::string_view contents, bool adds_generation_prompt = false) {
  nlohmann::json messages;
  for (const char content : contents) {
    messages.push_back({{"role", messages.size() % 2 == 0 ? "user" : "assistant"}, {"content", std::string{content}}});
  }
  return {nlohmann::json{{"messages", messages}, {"add_generation_prompt", adds_generation_prompt}}.dump()};
}

struct ContentRange {
  Tokens::const_iterator begin;
  Tokens::const_iterator end;
};

/// The tokens of `chat` that differ in `variant`, which has other content in one message.
ContentRange find_content(const Tokens& chat, const Tokens& variant) {
  return {std::ranges::mismatch(chat, variant).in1,
          std::mismatch(chat.rbegin(), chat.rend(), variant.rbegin(), variant.rend()).first.base()};
}

}  // namespace

/// The text of render_chats.py.
std::string_view get_render_chats_script();

namespace text {

std::vector<std::string> render_chats(const std::filesystem::path& model_directory, std::span<const Conversation> chats,
                                      const Job& job) {
  const std::map<std::string, std::string> templates = read_chat_templates(model_directory);
  if (templates.empty()) {
    if (std::ranges::contains(chats, "", &Conversation::plain_text)) {
      throw InputError(
          "the data contains chats, and the model has no chat template. Provide plain text, or rows of input_ids");
    }
    return chats | std::views::transform(&Conversation::plain_text) | std::ranges::to<std::vector>();
  }
  std::string input = to_json_text({{"templates", templates}, {"variables", read_special_tokens(model_directory)}});
  for (const Conversation& chat : chats) (input += '\n') += chat.arguments;
  const std::string output =
      run_python_script(get_render_chats_script(), {}, input, "cannot apply the model's chat template", job);

  std::vector<std::string> texts;
  for (const auto line : std::views::split(output, '\n')) {
    if (!line.empty()) texts.push_back(nlohmann::json::parse(line.begin(), line.end()));
  }
  return texts;
}

}  // namespace text

std::optional<ChatFormat> infer_chat_format(const Tokenizer& tokenizer, const std::filesystem::path& model_directory,
                                            const Job& job) {
  enum Probe { kBase, kOtherFirst, kOtherSecond, kOtherThird, kUnprompted, kPrompted, kOtherPrompted };
  const std::array probes{make_probe_chat("xxx"),    make_probe_chat("qxx"), make_probe_chat("xqx"),
                          make_probe_chat("xxq"),    make_probe_chat("x"),   make_probe_chat("x", true),
                          make_probe_chat("q", true)};
  std::vector<Tokens> chats;
  try {
    chats = tokenizer.encode(probes, job);
  } catch (const InputError&) {
    // The model has no chat template, or the template rejects a plain conversation.
    return std::nullopt;
  }
  const ContentRange first = find_content(chats[kBase], chats[kOtherFirst]);
  const ContentRange second = find_content(chats[kBase], chats[kOtherSecond]);
  const ContentRange third = find_content(chats[kBase], chats[kOtherThird]);
  const std::array bounds{first.begin, first.end, second.begin, second.end, third.begin, third.end};
  if (std::ranges::adjacent_find(bounds, std::greater_equal()) != bounds.end()) return std::nullopt;

  ChatFormat format{.prefix = {chats[kBase].cbegin(), first.begin},
                    .after_user = {first.end, second.begin},
                    .after_assistant = {second.end, third.begin},
                    .stop_tokens = text::read_stop_tokens(model_directory)};
  // A reasoning model's generation prompt differs from what precedes an earlier assistant message.
  if (const ContentRange content = find_content(chats[kPrompted], chats[kOtherPrompted]);
      chats[kPrompted] != chats[kUnprompted] && content.end != chats[kPrompted].cend()) {
    format.after_user.assign(content.end, chats[kPrompted].cend());
  }
  // The separators' own control tokens end a message. Those only in the generation prompt, such as <think>, do not.
  const auto is_added = [&](TokenId id) { return tokenizer.is_added_token(id); };
  if (is_added(format.after_user.front())) format.stop_tokens.push_back(format.after_user.front());
  format.stop_tokens.append_range(format.after_assistant | std::views::filter(is_added));
  if (const auto eos = tokenizer.find_special_token("eos_token")) format.stop_tokens.push_back(*eos);
  return format;
}

ChatWriter::ChatWriter(const ChatFormat& format, std::size_t sequence_length)
    : format_(&format),
      pending_(format.prefix),
      max_user_length_(std::clamp<std::size_t>((sequence_length - format.prefix.size() - format.after_user.size()) / 3,
                                               1, kMaxUserTokens)) {}

bool ChatWriter::fits_sequence(const ChatFormat& format, std::size_t sequence_length) {
  return 4 * (format.prefix.size() + format.after_user.size()) <= 3 * sequence_length;
}

TokenId ChatWriter::advance(TokenId sampled) {
  if (pending_.empty()) {
    const bool ends_message =
        std::ranges::contains(format_->stop_tokens, sampled) || (is_user_ && message_length_ == max_user_length_);
    if (!ends_message) {
      ++message_length_;
      return sampled;
    }
    pending_ = is_user_ ? format_->after_user : format_->after_assistant;
    is_user_ = !is_user_;
    message_length_ = 0;
  }
  return std::exchange(pending_, pending_.subspan(1)).front();
}

}  // namespace espalier
