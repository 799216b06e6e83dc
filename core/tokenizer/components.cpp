#include "core/tokenizer/components.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/tokenizer/bpe.h"
#include "core/tokenizer/regex.h"
#include "core/tokenizer/tokenizer_files.h"
#include "core/tokenizer/unicode.h"

namespace espalier::text {
namespace {

std::string_view trim_right(std::string_view text) {
  while (is_whitespace(get_last_character(text))) text.remove_suffix(get_last_character(text).size());
  return text;
}

std::string_view trim_left(std::string_view text) {
  while (is_whitespace(get_first_character(text))) text.remove_prefix(get_first_character(text).size());
  return text;
}

using nlohmann::json;

constexpr std::size_t kMaxComponents = 64;
constexpr std::string_view kGpt2SplitPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::string get_component_type(const json& component) {
  return component.at("type");
}

Regex parse_pattern(const json& component) {
  const json& pattern = component.at("pattern");
  if (pattern.contains("String")) return Regex(pattern["String"].get<std::string>(), Regex::Syntax::literal);
  return Regex(pattern.at("Regex").get<std::string>());
}

Normalizer make_replace_normalizer(Regex pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](std::string_view text, const Job& job) {
    std::string result;
    pattern.partition(text, [&](std::string_view part, bool is_match) {
      job.throw_if_stopped();
      result += is_match ? content : part;
    });
    return result;
  };
}

Normalizer make_prepend_normalizer(std::string prefix) {
  return [prefix = std::move(prefix)](std::string_view text, const Job&) {
    return text.empty() ? std::string() : prefix + std::string(text);
  };
}

enum class SplitBehavior { keep_all, keep_matches, keep_gaps, merge_with_previous };

/// Each piece ends with a match, except perhaps the last.
PreTokenizer make_merging_pre_tokenizer(Regex pattern) {
  return [pattern = std::move(pattern)](Piece piece, const PieceSink& sink) {
    std::string_view remaining = piece.text;
    pattern.partition(piece.text, [&](std::string_view part, bool is_match) {
      if (!is_match) return;
      const std::string_view merged(remaining.begin(), part.end());
      sink(piece.slice(merged));
      remaining.remove_prefix(merged.size());
    });
    if (!remaining.empty()) sink(piece.slice(remaining));
  };
}

PreTokenizer make_split_pre_tokenizer(Regex pattern, SplitBehavior behavior = SplitBehavior::keep_all) {
  if (behavior == SplitBehavior::merge_with_previous) return make_merging_pre_tokenizer(std::move(pattern));
  return [pattern = std::move(pattern), behavior](Piece piece, const PieceSink& sink) {
    pattern.partition(piece.text, [&](std::string_view part, bool is_match) {
      if (behavior == SplitBehavior::keep_all || is_match == (behavior == SplitBehavior::keep_matches))
        sink(piece.slice(part));
    });
  };
}

SplitBehavior parse_split_behavior(const json& component) {
  const std::string behavior = component.at("behavior");
  if (behavior == "Isolated") return SplitBehavior::keep_all;
  if (behavior == "MergedWithPrevious" && !get_field_or(component, "invert", false))
    return SplitBehavior::merge_with_previous;
  if (behavior == "Removed")
    return get_field_or(component, "invert", false) ? SplitBehavior::keep_matches : SplitBehavior::keep_gaps;
  throw InputError(
      "the tokenizer's Split behavior {} is not supported; Isolated, Removed and, without invert, MergedWithPrevious "
      "are",
      behavior);
}

void add_prefix_space(Piece piece, const PieceSink& sink) {
  if (piece.text.starts_with(' ')) return sink(piece);
  sink({" " + std::string(piece.text), piece.is_text_start});
}

/// GPT-2's bytes_to_unicode: a printable Latin-1 byte maps to itself, and the others to U+0100 onward, in order.
std::array<std::string, 256> make_byte_alphabet() {
  std::array<std::string, 256> alphabet;
  char32_t next_code_point = 0x100;
  for (char32_t byte = 0; byte < alphabet.size(); ++byte) {
    const bool is_printable = (byte >= U'!' && byte <= U'~') || (byte >= U'¡' && byte != U'\u00AD');
    alphabet[byte] = to_utf8(is_printable ? byte : next_code_point++);
  }
  return alphabet;
}

void encode_byte_level(Piece piece, const PieceSink& sink) {
  const std::array<std::string, 256>& alphabet = get_byte_alphabet();
  std::string encoded;
  for (const char byte : piece.text) encoded += alphabet[static_cast<unsigned char>(byte)];
  sink({encoded, piece.is_text_start});
}

PreTokenizer make_metaspace_pre_tokenizer(const json& component) {
  const std::string replacement = component.at("replacement");
  const auto scheme = get_field_or<std::string>(component, "prepend_scheme",
                                                get_field_or(component, "add_prefix_space", true) ? "always" : "never");
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    throw InputError("the tokenizer's prepend_scheme {} is not supported; always, first and never are", scheme);
  }
  return
      [replacement, scheme, should_split = get_field_or(component, "split", true)](Piece piece, const PieceSink& sink) {
        std::string replaced = replace_all(piece.text, " ", replacement);
        const bool should_prepend = scheme == "always" || (scheme == "first" && piece.is_text_start);
        if (should_prepend && !replaced.starts_with(replacement)) replaced.insert(0, replacement);
        const Piece replaced_piece{replaced, piece.is_text_start};
        for (std::string_view remaining = replaced; !remaining.empty();) {
          const std::string_view word =
              should_split ? remaining.substr(0, remaining.find(replacement, get_first_character(remaining).size()))
                           : remaining;
          sink(replaced_piece.slice(word));
          remaining.remove_prefix(word.size());
        }
      };
}

void apply_template(const json& component, SpecialTokenTemplate& token_template) {
  SpecialTokenTemplate outer;
  std::vector<TokenId>* destination = &outer.prefix;
  for (const json& item : component.at("single")) {
    if (item.contains("Sequence")) {
      destination = &outer.suffix;
      continue;
    }
    const std::string name = item.at("SpecialToken").at("id");
    for (const json& id : component.at("special_tokens").at(name).at("ids")) destination->push_back(to_token_id(id));
  }
  token_template.prefix.insert(token_template.prefix.begin(), outer.prefix.begin(), outer.prefix.end());
  token_template.suffix.insert(token_template.suffix.end(), outer.suffix.begin(), outer.suffix.end());
}

std::string decode_byte_level(std::string_view token) {
  std::string bytes;
  while (!token.empty()) {
    const std::string_view character = get_first_character(token);
    token.remove_prefix(character.size());
    const auto* found = std::ranges::find(get_byte_alphabet(), character);
    if (found == get_byte_alphabet().end()) {
      bytes += character;
    } else {
      bytes += static_cast<char>(found - get_byte_alphabet().begin());
    }
  }
  return bytes;
}

/// A byte-fallback token has the form "<0xC3>".
std::string decode_sentencepiece(std::string_view token) {
  if (token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) {
    unsigned char byte = 0;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) return {static_cast<char>(byte)};
  }
  return replace_all(token, kMetaspace, " ");
}

}  // namespace

void AddedTokens::add(const std::string& content, const AddedToken& token) {
  if (content.empty()) return;
  tokens_.emplace(content, token);
  lengths_.insert(content.size());
  first_bytes_.set(static_cast<unsigned char>(content.front()));
}

const AddedTokens::Entry* AddedTokens::find_longest_prefix(std::string_view text) const {
  if (!first_bytes_[static_cast<unsigned char>(text.front())]) return nullptr;
  for (const std::size_t length : lengths_) {
    if (const auto found = tokens_.find(text.substr(0, length)); found != tokens_.end()) return &*found;
  }
  return nullptr;
}

void AddedTokens::split(Piece piece, const std::function<void(TokenId)>& on_token, const PieceSink& on_text) const {
  const std::string_view text = piece.text;
  std::size_t emitted_end = 0;
  const auto emit_text_until = [&](std::size_t end) {
    if (end > emitted_end) on_text(piece.slice(text.substr(emitted_end, end - emitted_end)));
  };

  for (std::size_t position = 0; position < text.size();) {
    const Entry* entry = find_longest_prefix(text.substr(position));
    if (entry == nullptr) {
      ++position;
      continue;
    }
    const auto& [content, token] = *entry;
    const std::string_view before = text.substr(0, position);
    position += content.size();
    const std::string_view after = text.substr(position);
    const bool is_inside_word =
        is_word_character(get_last_character(before)) || is_word_character(get_first_character(after));
    if (token.single_word && is_inside_word) continue;

    emit_text_until((token.lstrip ? trim_right(before) : before).size());
    on_token(token.id);
    emitted_end = text.size() - (token.rstrip ? trim_left(after) : after).size();
  }
  emit_text_until(text.size());
}

std::vector<const json*> flatten_components(const json& entry, const char* list_key) {
  std::vector<const json*> components;
  std::vector<const json*> pending;
  if (!entry.is_null()) pending.push_back(&entry);
  while (!pending.empty()) {
    const json* component = pending.back();
    pending.pop_back();
    if (get_component_type(*component) == "Sequence") {
      const json& members = component->at(list_key);
      for (auto member = members.rbegin(); member != members.rend(); ++member) pending.push_back(&*member);
    } else {
      components.push_back(component);
    }
  }
  if (components.size() > kMaxComponents)
    throw InputError("the tokenizer has more than {} {}", kMaxComponents, list_key);
  return components;
}

std::vector<Normalizer> read_normalizers(const json& entry) {
  std::vector<Normalizer> normalizers;
  for (const json* component : flatten_components(entry, "normalizers")) {
    const std::string type = get_component_type(*component);
    if (type == "NFC") {
      normalizers.emplace_back(to_nfc);
    } else if (type == "Prepend") {
      normalizers.push_back(make_prepend_normalizer(component->at("prepend")));
    } else if (type == "Replace") {
      normalizers.push_back(make_replace_normalizer(parse_pattern(*component), component->at("content")));
    } else {
      throw InputError("the tokenizer's normalizer {} is not supported; NFC, Prepend and Replace are", type);
    }
  }
  return normalizers;
}

std::vector<PreTokenizer> read_pre_tokenizers(const json& entry) {
  std::vector<PreTokenizer> pre_tokenizers;
  for (const json* component : flatten_components(entry, "pretokenizers")) {
    const std::string type = get_component_type(*component);
    if (type == "ByteLevel") {
      if (get_field_or(*component, "add_prefix_space", true)) pre_tokenizers.emplace_back(add_prefix_space);
      if (get_field_or(*component, "use_regex", true))
        pre_tokenizers.push_back(make_split_pre_tokenizer(Regex(kGpt2SplitPattern)));
      pre_tokenizers.emplace_back(encode_byte_level);
    } else if (type == "Digits") {
      pre_tokenizers.push_back(make_split_pre_tokenizer(
          Regex(get_field_or(*component, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)")));
    } else if (type == "Metaspace") {
      pre_tokenizers.push_back(make_metaspace_pre_tokenizer(*component));
    } else if (type == "Split") {
      pre_tokenizers.push_back(make_split_pre_tokenizer(parse_pattern(*component), parse_split_behavior(*component)));
    } else {
      throw InputError("the tokenizer's pre-tokenizer {} is not supported; ByteLevel, Digits, Metaspace and Split are",
                       type);
    }
  }
  return pre_tokenizers;
}

SpecialTokenTemplate read_post_processors(const json& entry) {
  SpecialTokenTemplate token_template;
  for (const json* component : flatten_components(entry, "processors")) {
    const std::string type = get_component_type(*component);
    if (type == "TemplateProcessing") {
      apply_template(*component, token_template);
    } else if (type != "ByteLevel") {  // ByteLevel adjusts offsets, never ids.
      throw InputError("the tokenizer's post-processor {} is not supported; ByteLevel and TemplateProcessing are",
                       type);
    }
  }
  return token_template;
}

bool is_byte_level(const json& pre_tokenizers) {
  return std::ranges::any_of(flatten_components(pre_tokenizers, "pretokenizers"),
                             [](const json* component) { return get_component_type(*component) == "ByteLevel"; });
}

const std::array<std::string, 256>& get_byte_alphabet() {
  static const std::array<std::string, 256> alphabet = make_byte_alphabet();
  return alphabet;
}

TokenDecoder::TokenDecoder(const StringMap<TokenId>& vocabulary, bool is_byte_level) : is_byte_level_(is_byte_level) {
  tokens_.reserve(vocabulary.size());
  for (const auto& [token, id] : vocabulary) tokens_.emplace(id, token);
}

std::string TokenDecoder::operator()(TokenId id) const {
  if (const auto added = added_tokens_.find(id); added != added_tokens_.end()) {
    return is_byte_level_ ? added->second : replace_all(added->second, kMetaspace, " ");
  }
  const auto found = tokens_.find(id);
  if (found == tokens_.end()) return {};
  return is_byte_level_ ? decode_byte_level(found->second) : decode_sentencepiece(found->second);
}

}  // namespace espalier::text
