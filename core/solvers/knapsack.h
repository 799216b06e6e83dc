#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace espalier {

struct KnapsackOption {
  std::int64_t bytes = 0;
  double loss = 0;
};

/// Solves a multiple-choice knapsack, which takes one option of each item, for all capacities at once. The dynamic
/// program keeps exact sizes, and one partial solution per 1/`kBucketCount` of their range.
class KnapsackFrontier {
 public:
  static constexpr std::int64_t kBucketCount = 4096;

  /// Each item has at least one option.
  explicit KnapsackFrontier(const std::vector<std::vector<KnapsackOption>>& items);

  /// The Pareto-optimal solutions, with ascending bytes and descending loss. The first has the minimum byte count.
  std::span<const KnapsackOption> get_totals() const { return totals_; }
  /// The index of each item's option in the solution with this index in `get_totals`.
  std::vector<std::size_t> get_choices(std::size_t index) const;

 private:
  struct Step {
    std::uint16_t parent_index;
    std::uint16_t option_index;
  };

  std::vector<KnapsackOption> totals_;
  std::vector<std::vector<Step>> steps_;  ///< By item and solution.
};

}  // namespace espalier
