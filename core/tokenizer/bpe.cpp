#include "core/tokenizer/bpe.h"

#include <queue>
#include <utility>

#include "core/tokenizer/tokenizer_files.h"
#include "core/tokenizer/unicode.h"

namespace espalier::text {
namespace {

using nlohmann::json;

constexpr std::size_t kMaxCachedWordBytes = 128;
constexpr std::size_t kMaxCachedWords = 1U << 18U;
constexpr TokenId kRemovedToken = -1;

std::uint64_t make_pair_key(TokenId left, TokenId right) {
  return static_cast<std::uint64_t>(left) << 32U | static_cast<std::uint32_t>(right);
}

void validate_bpe_config(const json& model) {
  // Files written before 2021 have no "type".
  const auto type = get_field_or<std::string>(model, "type", "BPE");
  if (type != "BPE") throw InputError("the tokenizer's model is {}; only BPE is supported", type);
  if (get_field_or(model, "dropout", 0.0) != 0) throw InputError("the tokenizer's BPE dropout is not supported");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!get_field_or<std::string>(model, affix, "").empty())
      throw InputError("the tokenizer's {} is not supported", affix);
  }
}

/// A merge is serialized as "left right" or ["left", "right"].
std::pair<std::string, std::string> parse_merge(const json& merge) {
  if (merge.is_array()) return {merge.at(0), merge.at(1)};
  const auto& line = merge.get_ref<const std::string&>();
  const std::size_t space_offset = line.find(' ');
  if (space_offset == std::string::npos) throw InputError("the tokenizer's merge \"{}\" is not a pair of tokens", line);
  return {line.substr(0, space_offset), line.substr(space_offset + 1)};
}

}  // namespace

Bpe::Bpe(const json& model)
    : fuse_unk_(get_field_or(model, "fuse_unk", false)),
      byte_fallback_(get_field_or(model, "byte_fallback", false)),
      ignore_merges_(get_field_or(model, "ignore_merges", false)) {
  validate_bpe_config(model);
  const auto& vocabulary = model.at("vocab").get_ref<const json::object_t&>();
  vocabulary_.reserve(vocabulary.size());
  for (const auto& [token, id] : vocabulary) vocabulary_.emplace(token, to_token_id(id));
  if (const json& unk_token = get_field(model, "unk_token"); !unk_token.is_null())
    unk_id_ = find_token_id(unk_token.get<std::string>());
  read_merges(model.at("merges"));
}

void Bpe::read_merges(const json& merges) {
  can_split_at_metaspace_ = !ignore_merges_ && vocabulary_.contains(kMetaspace);
  merges_.reserve(merges.size());
  std::int32_t rank = 0;
  for (const json& entry : merges) {
    const auto [left, right] = parse_merge(entry);
    merges_[make_pair_key(get_token_id(left), get_token_id(right))] = {.rank = rank++,
                                                                       .merged_id = get_token_id(left + right)};
    if (right.starts_with(kMetaspace) && !left.ends_with(kMetaspace)) can_split_at_metaspace_ = false;
  }
}

std::optional<TokenId> Bpe::find_token_id(std::string_view token) const {
  const auto found = vocabulary_.find(token);
  return found == vocabulary_.end() ? std::nullopt : std::optional(found->second);
}

TokenId Bpe::get_token_id(std::string_view token) const {
  if (const auto id = find_token_id(token)) return *id;
  throw InputError("the tokenizer's merges use \"{}\", which is not in its vocabulary", token);
}

const Bpe::Merge* Bpe::find_merge(TokenId left, TokenId right) const {
  const auto found = merges_.find(make_pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void Bpe::encode(std::string_view piece, WordCache& cache, std::vector<TokenId>& ids, const Job& job) const {
  while (!piece.empty()) {
    job.throw_if_stopped();
    const std::string_view word = get_first_word(piece);
    piece.remove_prefix(word.size());
    if (const auto cached = cache.find(word); cached != cache.end()) {
      ids.insert(ids.end(), cached->second.begin(), cached->second.end());
      continue;
    }
    std::vector<TokenId> tokens = encode_word(word, job);
    ids.append_range(tokens);
    if (word.size() <= kMaxCachedWordBytes && cache.size() < kMaxCachedWords) cache.emplace(word, std::move(tokens));
  }
}

/// SentencePiece-style tokenizers pass the whole text as one piece. Splitting it at boundaries that no merge crosses
/// gives the same tokens and makes the word cache effective.
std::string_view Bpe::get_first_word(std::string_view piece) const {
  if (!can_split_at_metaspace_) return piece;
  std::size_t prefix_length = 0;
  while (piece.substr(prefix_length).starts_with(kMetaspace)) prefix_length += kMetaspace.size();
  return piece.substr(0, piece.find(kMetaspace, prefix_length));
}

std::vector<TokenId> Bpe::encode_word(std::string_view word, const Job& job) const {
  if (const auto word_id = ignore_merges_ ? find_token_id(word) : std::nullopt) return {*word_id};
  std::vector<TokenId> tokens = encode_characters(word, job);
  apply_merges(tokens, job);
  return tokens;
}

std::vector<TokenId> Bpe::encode_characters(std::string_view word, const Job& job) const {
  std::vector<TokenId> tokens;
  bool follows_unknown = false;
  while (!word.empty()) {
    job.throw_if_stopped();
    const std::string_view character = get_first_character(word);
    word.remove_prefix(character.size());
    const std::optional<TokenId> id = find_token_id(character);
    if (id) tokens.push_back(*id);
    const bool is_unknown = !id && !append_byte_tokens(character, tokens);
    if (is_unknown && unk_id_ && !(fuse_unk_ && follows_unknown)) tokens.push_back(*unk_id_);
    follows_unknown = is_unknown;
  }
  return tokens;
}

bool Bpe::append_byte_tokens(std::string_view character, std::vector<TokenId>& tokens) const {
  if (!byte_fallback_) return false;
  const std::size_t size_before = tokens.size();
  for (const char byte : character) {
    const std::optional<TokenId> id = find_token_id(fmt::format("<0x{:02X}>", static_cast<unsigned char>(byte)));
    if (!id) {
      tokens.resize(size_before);
      return false;
    }
    tokens.push_back(*id);
  }
  return true;
}

/// Applies the lowest-ranked merge, leftmost first, until none applies. Uses a min-heap over a linked list of tokens.
void Bpe::apply_merges(std::vector<TokenId>& tokens, const Job& job) const {
  using Position = std::int32_t;
  using Candidate = std::pair<std::int32_t, Position>;  // The rank, and the left token's position.
  const auto count = static_cast<Position>(tokens.size());
  std::vector<Position> previous(count);
  std::vector<Position> next(count);
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;

  const auto find_merge_at = [&](Position left) -> const Merge* {
    if (left < 0 || tokens[left] == kRemovedToken || next[left] == count) return nullptr;
    return find_merge(tokens[left], tokens[next[left]]);
  };
  const auto push_candidate = [&](Position left) {
    job.throw_if_stopped();
    if (const Merge* found = find_merge_at(left)) candidates.emplace(found->rank, left);
  };

  for (Position position = 0; position < count; ++position) {
    previous[position] = position - 1;
    next[position] = position + 1;
    push_candidate(position);
  }
  while (!candidates.empty()) {
    job.throw_if_stopped();
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* found = find_merge_at(left);
    if (found == nullptr || found->rank != rank) continue;  // Stale: one of the two tokens was merged since.
    const Position right = next[left];
    tokens[left] = found->merged_id;
    tokens[right] = kRemovedToken;
    next[left] = next[right];
    if (next[left] < count) previous[next[left]] = left;
    push_candidate(previous[left]);
    push_candidate(left);
  }
  std::erase(tokens, kRemovedToken);
}

}  // namespace espalier::text
