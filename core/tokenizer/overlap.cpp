#include "core/tokenizer/overlap.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "core/common/token_hashes.h"

namespace espalier {
namespace {

constexpr std::size_t kMinShingleTokens = 8;
constexpr std::size_t kMinShingleBytes = 32;
constexpr std::size_t kMinRunTokens = 32;
constexpr double kMaxSharedFraction = 0.05;
constexpr double kMaxFractionWithBoilerplate = 0.9;
/// A shingle is boilerplate if it occurs in this many distinct records, and in this fraction of them.
constexpr std::size_t kMinBoilerplateRecords = 4;
constexpr double kMinBoilerplateFraction = 0.02;

void mark_range(std::vector<bool>& flags, std::size_t begin, std::size_t end) {
  std::ranges::fill(flags | std::views::take(end) | std::views::drop(begin), true);
}

}  // namespace

template <typename Visitor>
void OverlapDetector::for_each_shingle(std::span<const TokenId> text, const Visitor& visit) const {
  std::unordered_map<TokenId, std::size_t> byte_counts;
  const auto get_byte_count = [&](TokenId id) {
    const auto [entry, is_new] = byte_counts.try_emplace(id);
    if (is_new) entry->second = tokenizer_->get_byte_count(id);
    return entry->second;
  };
  std::size_t byte_count = 0;
  for (std::size_t begin = 0, end = 0; begin < text.size(); byte_count -= get_byte_count(text[begin++])) {
    while (end - begin < max_shingle_tokens_ && (end - begin < min_shingle_tokens_ || byte_count < kMinShingleBytes)) {
      if (end == text.size()) return;
      byte_count += get_byte_count(text[end++]);
    }
    visit(Shingle{begin, end, hash_tokens(text.subspan(begin, end - begin)) & hash_mask_});
  }
}

// A calibration sequence may begin with an inserted BOS token, so only length - 1 tokens are certainly in the text.
OverlapDetector::OverlapDetector(const Tokenizer& tokenizer, std::span<const TokenId> reference,
                                 std::size_t sequence_length)
    : tokenizer_(&tokenizer),
      min_shingle_tokens_(kMinShingleTokens),
      max_shingle_tokens_(std::clamp<std::size_t>(sequence_length, 3, kMinRunTokens + 1) - 1),
      min_run_tokens_(max_shingle_tokens_),
      hash_mask_(UINT64_MAX) {
  for (std::size_t begin = 0; begin < reference.size(); begin += sequence_length) {
    for_each_shingle(reference.subspan(begin, sequence_length),
                     [&](Shingle shingle) { reference_.insert(shingle.hash); });
  }
}

OverlapDetector::OverlapDetector(const Tokenizer& tokenizer, std::span<const std::int32_t> block_hashes)
    : tokenizer_(&tokenizer),
      min_shingle_tokens_(kHashBlockSize),
      max_shingle_tokens_(kHashBlockSize),
      min_run_tokens_(kMinRunTokens),
      hash_mask_(UINT32_MAX) {
  for (const std::int32_t hash : block_hashes) reference_.insert(static_cast<std::uint32_t>(hash));
}

void OverlapDetector::find_boilerplate(std::span<const std::vector<TokenId>> records) {
  std::unordered_set<std::uint64_t> distinct_records;
  std::unordered_map<std::uint64_t, std::size_t> record_counts;
  for (const std::vector<TokenId>& record : records) {
    if (!distinct_records.insert(hash_tokens(record)).second) continue;
    std::unordered_set<std::uint64_t> seen;
    for_each_shingle(record, [&](Shingle shingle) {
      if (seen.insert(shingle.hash).second) ++record_counts[shingle.hash];
    });
  }
  const auto threshold =
      std::max(kMinBoilerplateRecords,
               static_cast<std::size_t>(kMinBoilerplateFraction * static_cast<double>(distinct_records.size())));
  for (const auto& [hash, count] : record_counts) {
    if (count >= threshold) boilerplate_.insert(hash);
  }
}

std::vector<bool> OverlapDetector::find_overlaps(std::span<const TokenId> text, std::size_t sequence_length,
                                                 const Job& job) const {
  std::vector<bool> overlaps(text.size() / sequence_length);
  if (reference_.empty()) return overlaps;
  std::vector<Shingle> matches;
  std::vector<bool> is_boilerplate(text.size());
  for_each_shingle(text, [&](Shingle shingle) {
    job.throw_if_stopped();
    if (boilerplate_.contains(shingle.hash)) mark_range(is_boilerplate, shingle.begin, shingle.end);
    if (reference_.contains(shingle.hash)) matches.push_back(shingle);
  });

  std::vector<bool> is_matched(text.size());
  std::vector<bool> is_shared(text.size());
  Shingle run{};
  for (const Shingle& match : matches) {
    mark_range(is_matched, match.begin, match.end);
    if (std::ranges::contains(is_boilerplate | std::views::take(match.end) | std::views::drop(match.begin), true))
      continue;
    mark_range(is_shared, match.begin, match.end);
    run = {match.begin <= run.end && run.end > 0 ? run.begin : match.begin, match.end, 0};
    if (run.end - run.begin < min_run_tokens_) continue;
    mark_range(overlaps, run.begin / sequence_length, (run.end - 1) / sequence_length + 1);
  }

  for (std::size_t index = 0; index < overlaps.size(); ++index) {
    const auto compute_fraction = [&](const std::vector<bool>& flags) {
      const auto sequence = flags | std::views::drop(index * sequence_length) | std::views::take(sequence_length);
      return static_cast<double>(std::ranges::count(sequence, true)) / static_cast<double>(sequence_length);
    };
    if (compute_fraction(is_shared) > kMaxSharedFraction ||
        compute_fraction(is_matched) > kMaxFractionWithBoilerplate) {
      overlaps[index] = true;
    }
  }
  return overlaps;
}

}  // namespace espalier
