#include <QCoreApplication>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "app/inputs/images.h"
#include "core/common/files.h"
#include "core/common/json.h"
#include "core/common/kernel_density.h"

namespace espalier {
namespace {

using nlohmann::json;

json dump_masks(const std::string& annotations) {
  json masks;
  for (const auto& [name, image] : load_annotations(annotations, {}).images) {
    for (const coco::Instance& instance : image.instances) {
      const Mask mask = coco::rasterize_mask(instance, image);
      const Click innermost = find_innermost_point(mask).value_or(Click{});
      masks[name].push_back({{"runs", encode_rle(mask)}, {"inmost", {innermost.x, innermost.y}}});
    }
  }
  return masks;
}

json compute_mask_ap(const std::string& annotations, const std::string& results_file) {
  const json results = read_json_file(results_file);
  coco::AveragePrecision precision;
  for (const auto& [name, image] : load_annotations(annotations, {}).images) {
    std::vector<coco::AveragePrecision::Prediction> predictions;
    for (const json& result : results) {
      if (result["image_id"] != image.id) continue;
      const auto run_lengths = result["segmentation"]["counts"].get<std::string>();
      predictions.push_back(
          {result["category_id"], result["score"], decode_rle(run_lengths, image.width, image.height)});
    }
    precision.add(image, predictions);
  }
  return precision.compute_value().value();
}

json dump_density(const std::string& floats_file, const std::string& thresholds_file) {
  const MappedFile file(floats_file);
  const Density density = estimate_density(
      {reinterpret_cast<const float*>(file.get_bytes().data()), file.get_bytes().size() / sizeof(float)});
  json peaks;
  for (const json& thresholds : read_json_file(thresholds_file))
    peaks.push_back(find_peaks(density, thresholds[0], thresholds[1]));
  return {{"low", density.low}, {"high", density.high}, {"values", density.values}, {"peaks", peaks}};
}

json dump_pixels(const std::string& file) {
  const Image image = load_image(file);
  return {{"shape", {image.height, image.width, 3}}, {"pixels", image.pixels}};
}

json run_subcommand(const std::vector<std::string>& arguments) {
  if (arguments.size() == 2 && arguments[0] == "masks") return dump_masks(arguments[1]);
  if (arguments.size() == 3 && arguments[0] == "ap") return compute_mask_ap(arguments[1], arguments[2]);
  if (arguments.size() == 3 && arguments[0] == "density") return dump_density(arguments[1], arguments[2]);
  if (arguments.size() == 2 && arguments[0] == "pixels") return dump_pixels(arguments[1]);
  throw InputError("usage: print-images masks COCO | ap COCO RESULTS | density FLOATS THRESHOLDS | pixels IMAGE");
}

}  // namespace
}  // namespace espalier

/// Prints JSON for tests/reference to compare with pycocotools, SciPy and Pillow.
int main(int argc, char** argv) {
  const QCoreApplication application(argc, argv);
  try {
    std::cout << espalier::run_subcommand({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
