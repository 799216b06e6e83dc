#include "core/solvers/knapsack.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "core/common/numbers.h"

namespace espalier {

KnapsackFrontier::KnapsackFrontier(const std::vector<std::vector<KnapsackOption>>& items) : totals_(1) {
  struct Candidate {
    KnapsackOption total{0, std::numeric_limits<double>::infinity()};
    Step step{};
  };
  std::int64_t byte_range = 1;
  for (const std::vector<KnapsackOption>& options : items) {
    const auto [smallest, largest] = std::ranges::minmax(options, {}, &KnapsackOption::bytes);
    byte_range += largest.bytes - smallest.bytes;
    const std::int64_t min_bytes = totals_.front().bytes + smallest.bytes;
    const std::int64_t bucket_bytes = ceil_div(byte_range, kBucketCount);
    std::vector<Candidate> buckets(kBucketCount + 1);
    for (const auto& [parent_index, parent] : std::views::enumerate(totals_)) {
      for (const auto& [option_index, option] : std::views::enumerate(options)) {
        const KnapsackOption total{parent.bytes + option.bytes, parent.loss + option.loss};
        // Rounding up reserves bucket 0 for the smallest solution.
        Candidate& best = buckets[ceil_div(total.bytes - min_bytes, bucket_bytes)];
        if (total.loss < best.total.loss)
          best = {total, {static_cast<std::uint16_t>(parent_index), static_cast<std::uint16_t>(option_index)}};
      }
    }
    totals_.clear();
    std::vector<Step>& steps = steps_.emplace_back();
    for (const Candidate& candidate : buckets) {
      if (!totals_.empty() && candidate.total.loss >= totals_.back().loss) continue;
      totals_.push_back(candidate.total);
      steps.push_back(candidate.step);
    }
  }
}

std::vector<std::size_t> KnapsackFrontier::get_choices(std::size_t index) const {
  std::vector<std::size_t> choices(steps_.size());
  for (const auto& [choice, steps] : std::views::zip(choices, steps_) | std::views::reverse) {
    choice = steps[index].option_index;
    index = steps[index].parent_index;
  }
  return choices;
}

}  // namespace espalier
