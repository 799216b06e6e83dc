#include "core/config/layer_rule.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <vector>

#include "core/common/errors.h"
#include "core/common/numbers.h"

namespace espalier {

void validate_sparsity(const Sparsity& sparsity) {
  const bool is_n_of_m = sparsity.group_size != 0 || sparsity.pruned_count != 0;
  if (is_n_of_m && (sparsity.pruned_count <= 0 || sparsity.pruned_count >= sparsity.group_size ||
                    sparsity.group_size > Sparsity::kMaxGroupSize)) {
    throw InputError("sparsity {}:{} is invalid: N:M prunes N of every M weights, with 0 < N < M <= {}",
                     sparsity.pruned_count, sparsity.group_size, Sparsity::kMaxGroupSize);
  }
  const bool is_valid_fraction = sparsity.fraction > 0 && sparsity.fraction < 1;
  if (!is_valid_fraction) {
    throw InputError("sparsity must be above 0 and below 1, as in 0.5 or 50%, not {}", sparsity.fraction);
  }
}

Sparsity parse_sparsity_or_zero(std::string_view text) {
  Sparsity sparsity;
  bool is_parsed = false;
  if (const std::size_t colon = text.find(':'); colon != std::string_view::npos) {
    is_parsed = try_parse_number(text.substr(0, colon), sparsity.pruned_count) &&
                try_parse_number(text.substr(colon + 1), sparsity.group_size);
    if (sparsity.group_size > 0) sparsity.fraction = static_cast<double>(sparsity.pruned_count) / sparsity.group_size;
  } else if (text.ends_with('%')) {
    // Dividing by 100 would round twice, and 33.3% would differ from 0.333.
    is_parsed = try_parse_number(fmt::format("{}e-2", text.substr(0, text.size() - 1)), sparsity.fraction);
  } else {
    is_parsed = try_parse_number(text, sparsity.fraction);
  }
  if (!is_parsed) throw InputError("cannot parse the sparsity \"{}\". Write it as 0.5, 50% or 2:4", text);
  if (sparsity != Sparsity{} || text.contains(':')) validate_sparsity(sparsity);
  return sparsity;
}

Sparsity parse_sparsity(std::string_view text) {
  const Sparsity sparsity = parse_sparsity_or_zero(text);
  validate_sparsity(sparsity);
  return sparsity;
}

std::string to_string(const Sparsity& sparsity) {
  if (sparsity.is_structured()) return fmt::format("{}:{}", sparsity.pruned_count, sparsity.group_size);
  return fmt::format("{:.12g}%", 100 * sparsity.fraction);
}

bool LayerRule::matches_module(const std::string& module_name) const {
  return fnmatch(pattern.c_str(), module_name.c_str(), 0) == 0 ||
         fnmatch(("*." + pattern).c_str(), module_name.c_str(), 0) == 0;
}

LayerRule parse_layer_rule(std::string_view text) {
  std::string compact(text);
  std::erase(compact, ' ');
  const std::size_t equals_position = compact.rfind('=');
  if (equals_position == std::string::npos) {
    throw InputError("cannot parse the layer rule \"{}\". Write it as layers.0.*=skip or down_proj=30%,8bits", text);
  }

  LayerRule rule{.pattern = compact.substr(0, equals_position)};
  for (std::string_view remaining = std::string_view(compact).substr(equals_position + 1); !remaining.empty();) {
    const std::string_view setting = remaining.substr(0, remaining.find(','));
    remaining.remove_prefix(std::min(remaining.size(), setting.size() + 1));
    constexpr std::string_view kBitsSuffix = "bits";
    if (setting == "skip") {
      rule.skip = true;
    } else if (int bits = 0; setting.starts_with('a') && try_parse_number(setting.substr(1), bits)) {
      rule.activation_bits = bits;
    } else if (!setting.ends_with(kBitsSuffix) && !setting.empty() &&
               std::isalpha(static_cast<unsigned char>(setting.front())) != 0) {
      rule.format = &get_weight_format(setting);
    } else if (!setting.ends_with(kBitsSuffix)) {
      rule.sparsity = parse_sparsity_or_zero(setting);
    } else if (!try_parse_number(setting.substr(0, setting.size() - kBitsSuffix.size()), rule.bits.emplace())) {
      throw InputError("cannot parse \"{}\" in the layer rule \"{}\". Write it as 8bits", setting, text);
    }
  }
  return rule;
}

std::string to_string(const LayerRule& rule) {
  std::vector<std::string> settings;
  if (rule.skip) settings.emplace_back("skip");
  if (rule.sparsity) settings.push_back(to_string(*rule.sparsity));
  if (rule.bits) settings.push_back(fmt::format("{}bits", *rule.bits));
  if (rule.format != nullptr) settings.emplace_back(rule.format->name);
  if (rule.activation_bits) settings.push_back(fmt::format("a{}", *rule.activation_bits));
  return fmt::format("{}={}", rule.pattern, fmt::join(settings, ","));
}

}  // namespace espalier
