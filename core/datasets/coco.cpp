#include "core/datasets/coco.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <ranges>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "core/common/errors.h"
#include "core/common/files.h"
#include "core/common/json.h"
#include "core/common/numbers.h"
#include "core/datasets/mask.h"

namespace espalier {
namespace {

using nlohmann::json;

constexpr int kMaxJsonDepth = 64;

}  // namespace

void read_json_lists(std::string_view text, const std::string& file_name, const ListReaders& readers, const Job& job) {
  reject_lfs_pointer(text, file_name);
  std::string list_key;
  int entry_depth = 1;
  std::size_t entry_number = 0;

  const auto dispatch_entry = [&](const json& entry) {
    job.throw_if_stopped();
    ++entry_number;
    const auto make_error = [&](std::string_view cause) {
      return InputError("{}, entry {}{}: {:.300}", file_name, entry_number, list_key.empty() ? "" : " of " + list_key,
                        cause);
    };
    try {
      if (const auto reader = readers.find(list_key); reader != readers.end()) reader->second(entry);
    } catch (const InputError& error) {
      throw make_error(error.what());
    } catch (const json::exception& error) {
      throw make_error(get_json_error_message(error));
    }
  };
  const auto on_event = [&](int depth, json::parse_event_t event, const json& value) {
    using Event = json::parse_event_t;
    if (depth > kMaxJsonDepth) throw InputError("{} is nested more than {} levels deep", file_name, kMaxJsonDepth);
    if (depth == 1 && event == Event::key) {
      list_key = value.get<std::string>();
      entry_depth = 2;
      entry_number = 0;
    }
    if (depth != entry_depth || event != Event::object_end) return true;
    dispatch_entry(value);
    return false;
  };
  try {
    std::ignore = json::parse(text, on_event);
  } catch (const json::exception& error) {
    throw InputError("{} is not valid JSON: {:.300}", file_name, get_json_error_message(error));
  }
}

}  // namespace espalier

namespace espalier::coco {
namespace {

using nlohmann::json;

constexpr double kMaxCoordinate = 100'000;
constexpr std::size_t kMaxDetections = 100;

const json& get_field(const json& entry, const char* key) {
  const auto found = entry.find(key);
  if (found == entry.end() || found->is_null()) throw InputError("\"{}\" is missing", key);
  return *found;
}

double parse_bounded_number(const json& value, const char* key, double limit) {
  if (!value.is_number()) throw InputError("\"{}\" has a JSON {}; expected a number", key, value.type_name());
  const auto number = value.get<double>();
  if (std::abs(number) > limit) throw InputError("\"{}\" has {}, above the limit of {}", key, number, limit);
  return number;
}

/// 42, 42.0 and "42" parse to the same id.
std::int64_t parse_id(const json& entry, const char* key) {
  const json& id = get_field(entry, key);
  if (id.is_number_integer()) return id.get<std::int64_t>();
  const std::string text =
      id.is_string() ? id.get<std::string>() : fmt::to_string(parse_bounded_number(id, key, HUGE_VAL));
  std::int64_t number = 0;
  return try_parse_number(text, number) ? number : static_cast<std::int64_t>(std::hash<std::string>()(text));
}

Box parse_box(const json& entry) {
  const json& numbers = get_field(entry, "bbox");
  if (!numbers.is_array() || numbers.size() != 4) throw InputError("\"bbox\" is not [x, y, width, height]");
  std::array<double, 4> box{};
  std::ranges::transform(numbers, box.begin(),
                         [](const json& item) { return parse_bounded_number(item, "bbox", kMaxCoordinate); });
  if (box[2] < 0 || box[3] < 0) throw InputError("\"bbox\" has a negative width or height: {} x {}", box[2], box[3]);
  return {static_cast<float>(box[0]), static_cast<float>(box[1]), static_cast<float>(box[0] + box[2]),
          static_cast<float>(box[1] + box[3])};
}

ImageEntry parse_image_entry(const json& entry) {
  const auto parse_dimension = [&](const char* key) {
    return static_cast<int>(parse_bounded_number(get_field(entry, key), key, kMaxCoordinate));
  };
  ImageEntry image{.id = parse_id(entry, "id"), .width = parse_dimension("width"), .height = parse_dimension("height")};
  if (image.width < 1 || image.height < 1)
    throw InputError("image size is {} x {}; expected at least 1 x 1", image.width, image.height);
  return image;
}

std::vector<double> parse_polygon(const json& numbers) {
  if (!numbers.is_array() || numbers.size() % 2 != 0) {
    throw InputError("\"segmentation\" is not a list of polygons, each [x0, y0, x1, y1, ...]");
  }
  std::vector<double> polygon;
  polygon.reserve(numbers.size());
  for (const json& number : numbers) polygon.push_back(parse_bounded_number(number, "segmentation", kMaxCoordinate));
  return polygon;
}

std::string parse_rle_counts(const json& counts) {
  if (counts.is_string()) return counts.get<std::string>();
  std::vector<std::int64_t> lengths;
  for (const json& count : counts) {
    lengths.push_back(std::llround(parse_bounded_number(count, "counts", kMaxCoordinate * kMaxCoordinate)));
  }
  return compress_run_lengths(lengths);
}

/// An instance not yet attached to its image, because "annotations" may precede "images" in the file.
struct PendingInstance {
  std::int64_t image_id = 0;
  Instance instance;
  std::array<int, 2> rle_size{};  ///< Height and width.
};

PendingInstance parse_instance(const json& entry) {
  PendingInstance result{.image_id = parse_id(entry, "image_id")};
  Instance& instance = result.instance;
  instance.category = parse_id(entry, "category_id");
  instance.box = parse_box(entry);
  const json crowd = entry.value("iscrowd", json());
  instance.is_crowd = crowd == 1 || crowd == true || crowd == "1";

  const auto segmentation = entry.find("segmentation");
  if (segmentation == entry.end() || segmentation->empty()) return result;
  if (segmentation->is_object()) {
    instance.rle = parse_rle_counts(get_field(*segmentation, "counts"));
    get_field(*segmentation, "size").get_to(result.rle_size);
  } else {
    for (const json& polygon : *segmentation) {
      if (!polygon.empty()) instance.polygons.push_back(parse_polygon(polygon));
    }
  }
  return result;
}

void validate_rle(const PendingInstance& pending, const ImageEntry& image) {
  if (pending.rle_size != std::array{image.height, image.width}) {
    throw InputError("the mask is {} x {}, but the image is {} x {}", pending.rle_size[1], pending.rle_size[0],
                     image.width, image.height);
  }
  parse_rle(pending.instance.rle, std::int64_t{image.width} * image.height);
}

std::unordered_map<std::int64_t, ImageEntry*> index_images_by_id(Annotations& annotations,
                                                                 const std::string& file_name) {
  std::unordered_map<std::int64_t, ImageEntry*> images;
  for (auto& [name, image] : annotations.images) {
    if (!images.emplace(image.id, &image).second) throw InputError("{}: image {} has a duplicate id", file_name, name);
  }
  return images;
}

namespace fs = std::filesystem;

/// Returns 2 * (number of common trailing path components), plus 1 if `entry` equals the path of `file` relative to
/// `directory`. Returns 0 if they do not match.
int score_match(const fs::path& entry, const fs::path& file, const fs::path& directory) {
  const auto count_components = [](const fs::path& path) { return std::distance(path.begin(), path.end()); };
  const std::vector<fs::path> entry_parts(entry.begin(), entry.end());
  const std::vector<fs::path> file_parts(file.begin(), file.end());
  const auto common_count =
      std::mismatch(entry_parts.rbegin(), entry_parts.rend(), file_parts.rbegin(), file_parts.rend()).first -
      entry_parts.rbegin();
  const auto relative_count = directory.empty() ? 1 : count_components(file) - count_components(directory);
  if (common_count < std::min(std::ssize(entry_parts), relative_count)) return 0;
  return static_cast<int>(2 * common_count) +
         (std::ssize(entry_parts) == relative_count && common_count == relative_count ? 1 : 0);
}

/// The highest-scoring candidate so far, and one that ties with it.
struct BestMatch {
  int score = 0;
  std::string name;
  std::string tied_name;

  void update(int candidate_score, const std::string& candidate) {
    if (candidate_score == score && score > 0) tied_name = candidate;
    if (candidate_score > score) *this = {candidate_score, candidate};
  }
};

/// Maps each entry's "file_name" to its best-matching file, if any.
std::map<std::string, BestMatch> find_best_files(const Annotations& annotations, const ImageSet& image_set) {
  // Frames of different videos share base names, so entries are indexed by every path suffix and by the full path.
  std::unordered_multimap<std::string_view, const std::string*> by_suffix;
  for (const std::string& name : annotations.images | std::views::keys) {
    for (std::size_t start = 0; start != std::string::npos; start = name.find('/', start + 1)) {
      by_suffix.emplace(std::string_view(name).substr(name[start] == '/' ? start + 1 : start), &name);
    }
  }
  std::map<std::string, BestMatch> best;
  for (const fs::path& file : image_set.files) {
    const auto add_candidate = [&](const std::string& name) {
      best[name].update(score_match(name, file, image_set.directory), file);
    };
    const std::string relative =
        image_set.directory.empty() ? file.filename() : file.lexically_relative(image_set.directory);
    for (auto [entry, end] = by_suffix.equal_range(relative); entry != end; ++entry) add_candidate(*entry->second);
    for (std::size_t slash = relative.find('/'); slash != std::string::npos; slash = relative.find('/', slash + 1)) {
      if (const std::string name = relative.substr(slash + 1); annotations.images.contains(name)) add_candidate(name);
    }
  }
  return best;
}

}  // namespace

Annotations parse_annotations(std::string_view text, const std::string& file_name, const Job& job) {
  Annotations annotations;
  std::vector<PendingInstance> instances;
  const auto read_image = [&](const json& entry) {
    auto path = get_field(entry, "file_name").get<std::string>();
    std::ranges::replace(path, '\\', '/');
    const std::string name = std::filesystem::path(path).lexically_normal();
    if (!annotations.images.emplace(name, parse_image_entry(entry)).second) {
      throw InputError("duplicate \"file_name\" {}. Images are matched by path, so rename one", name);
    }
  };
  const auto read_instance = [&](const json& entry) { instances.push_back(parse_instance(entry)); };
  const auto reject_results = [](const json&) {
    throw InputError("the top level is an array, as in detection results. Annotations are an object with \"images\"");
  };
  read_json_lists(text, file_name, {{"images", read_image}, {"annotations", read_instance}, {"", reject_results}}, job);
  if (annotations.images.empty())
    throw InputError("{} lists no \"images\", so it is not a COCO annotation file", file_name);

  const auto images = index_images_by_id(annotations, file_name);
  for (std::size_t i = 0; i < instances.size(); ++i) {
    try {
      const auto image = images.find(instances[i].image_id);
      // Subsets of a dataset often remove entries from "images" only.
      if (image == images.end()) continue;
      if (instances[i].rle_size != std::array{0, 0} || !instances[i].instance.rle.empty())
        validate_rle(instances[i], *image->second);
      image->second->instances.push_back(std::move(instances[i].instance));
    } catch (const InputError& error) {
      throw InputError("{}, entry {} of annotations: {}", file_name, i + 1, error.what());
    }
  }
  if (std::ranges::all_of(images, [](const auto& item) { return item.second->instances.empty(); })) {
    throw InputError("{} has no \"annotations\" whose \"image_id\" is among its images", file_name);
  }
  return annotations;
}

void add_detections(std::string_view text, const std::string& file_name, Annotations& annotations, const Job& job) {
  const auto images = index_images_by_id(annotations, file_name);
  const auto read_detection = [&](const json& entry) {
    const auto image = images.find(parse_id(entry, "image_id"));
    if (image == images.end()) return;
    const Detection detection{.category = parse_id(entry, "category_id"),
                              .box = parse_box(entry),
                              .score = parse_bounded_number(get_field(entry, "score"), "score", HUGE_VAL)};
    std::vector<Detection>& detections = image->second->detections;
    detections.insert(std::ranges::upper_bound(detections, detection.score, std::greater(), &Detection::score),
                      detection);
    if (detections.size() > kMaxDetections) detections.pop_back();
    annotations.has_detections = true;
  };
  read_json_lists(text, file_name, {{"", read_detection}, {"annotations", read_detection}}, job);
  if (!annotations.has_detections) {
    throw InputError("{} has no detection whose \"image_id\" is in the annotations. Pass results for the same images",
                     file_name);
  }
}

std::map<fs::path, const ImageEntry*> match_images(const Annotations& annotations, const ImageSet& image_set,
                                                   const ImageSet* other_set) {
  const auto other_files =
      other_set != nullptr ? find_best_files(annotations, *other_set) : std::map<std::string, BestMatch>();
  std::map<fs::path, BestMatch> best_entries;
  for (const auto& [name, file] : find_best_files(annotations, image_set)) {
    const auto other = other_files.find(name);
    if (other != other_files.end() && other->second.score >= file.score && other->second.name != file.name) continue;
    if (!file.tied_name.empty()) {
      throw InputError(
          "the annotations' file_name {} matches both {} and {}. Pass the directory that contains the annotated images",
          name, file.name, file.tied_name);
    }
    best_entries[file.name].update(file.score, name);
  }
  std::map<fs::path, const ImageEntry*> images;
  for (const auto& [file, entry] : best_entries) {
    if (!entry.tied_name.empty()) {
      throw InputError(
          "{} matches both {} and {} of the annotations. Pass the directory that their paths are relative to",
          file.string(), entry.name, entry.tied_name);
    }
    images[file] = &annotations.images.at(entry.name);
  }
  return images;
}

}  // namespace espalier::coco
