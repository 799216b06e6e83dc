#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "core/datasets/coco.h"
#include "core/datasets/mask.h"
#include "tests/support/fixtures.h"

namespace espalier::test {
namespace {

Mask parse_ascii_mask(const std::vector<std::string_view>& rows) {
  Mask mask{.width = static_cast<int>(rows[0].size()), .height = static_cast<int>(rows.size())};
  for (const std::string_view row : rows) {
    for (const char pixel : row) mask.pixels.push_back(pixel == '#' ? 1 : 0);
  }
  return mask;
}

TEST(Mask, ComputesAreaBoundsInnermostPointAndIou) {
  const Mask mask = parse_ascii_mask({"......", ".###..", ".####.", ".###.."});
  EXPECT_EQ(compute_area(mask), 10);
  EXPECT_EQ(compute_bounding_box(mask), (Box{1, 1, 5, 4}));
  EXPECT_EQ(find_innermost_point(mask), (Click{2, 2}));
  EXPECT_DOUBLE_EQ(compute_iou(mask, parse_ascii_mask({"##....", ".###..", "......", "......"})), 3.0 / 12);
}

TEST(Mask, HandlesEmptyMask) {
  const Mask empty = parse_ascii_mask({"..", ".."});
  EXPECT_FALSE(compute_bounding_box(empty));
  EXPECT_FALSE(find_innermost_point(empty));
  EXPECT_EQ(compute_iou(empty, empty), 1);
  EXPECT_EQ(compute_iou(empty, parse_ascii_mask({"#.", ".."})), 0);
}

TEST(Mask, RunLengthEncodingRoundTrips) {
  std::mt19937 rng(1);
  for (int iteration = 0; iteration < 300; ++iteration) {
    Mask mask{.width = 1 + iteration % 17, .height = 1 + iteration % 41};
    std::bernoulli_distribution is_inside(iteration % 11 / 10.0);
    for (int i = 0; i < mask.width * mask.height; ++i) mask.pixels.push_back(is_inside(rng) ? 1 : 0);
    ASSERT_EQ(decode_rle(encode_rle(mask), mask.width, mask.height), mask) << iteration;
  }
}

TEST(Mask, RejectsInvalidRunLengths) {
  EXPECT_EQ(decode_rle("13", 2, 2), parse_ascii_mask({".#", "##"}));
  EXPECT_THAT([] { decode_rle("14", 2, 2); }, throws_input_error("do not add up"));
  EXPECT_THAT([] { decode_rle("12", 2, 2); }, throws_input_error("do not add up"));
  EXPECT_THAT([] { decode_rle("O5", 2, 2); }, throws_input_error("negative"));
  for (const char* malformed : {"1o", "1 3", "oooooooooooooooooooo0", "\xFF"}) {
    EXPECT_THAT([&] { decode_rle(malformed, 2, 2); }, throws_input_error("malformed"));
  }
}

using nlohmann::json;

json make_coco_json() {
  return json::parse(R"({
    "images": [{"id": 7, "file_name": "val\\cat.jpg", "width": 4, "height": 3}],
    "annotations": [
      {"image_id": 7, "category_id": 1, "bbox": [1, 0, 2, 2], "segmentation": [[1, 0, 3, 0, 3, 2, 1, 2]]},
      {"image_id": 7, "category_id": 2, "bbox": [1, 0, 2, 2], "iscrowd": 1, "area": 3,
       "segmentation": {"size": [3, 4], "counts": [3, 2, 1, 2, 4]}},
      {"image_id": 8, "category_id": 1, "bbox": [0, 0, 1, 1], "segmentation": [[0, 0, 1, 0, 1, 1]]}]})");
}

coco::Annotations parse_coco_json(const json& contents) {
  return coco::parse_annotations(contents.dump(), "coco.json");
}

auto make_parse_call(const char* json_path, const json& value) {
  json contents = make_coco_json();
  contents[json::json_pointer(json_path)] = value;
  return [contents] { parse_coco_json(contents); };
}

TEST(Coco, ReadsPolygonsAndRunLengths) {
  const coco::ImageEntry image = parse_coco_json(make_coco_json()).images.at("val/cat.jpg");
  ASSERT_EQ(image.instances.size(), 2);
  const Mask square{4, 3, {0, 1, 1, 0, 0, 1, 1, 0, 0, 0, 0, 0}};
  for (const coco::Instance& instance : image.instances) {
    EXPECT_EQ(coco::rasterize_mask(instance, image), square);
    EXPECT_EQ(instance.box, (Box{1, 0, 3, 2}));
    EXPECT_EQ(instance.is_crowd, instance.category == 2);
  }
}

TEST(Coco, BoxWithoutMaskIsExcludedFromPrecision) {
  for (const json& segmentation : {json::array(), json::parse("[[]]"), json(), json::parse("[[1, 1, 1, 1, 1, 1]]")}) {
    json contents = make_coco_json();
    contents["annotations"][1] = {
        {"image_id", 7}, {"category_id", 1}, {"bbox", {0, 2, 4, 1}}, {"segmentation", segmentation}};
    const coco::ImageEntry image = parse_coco_json(contents).images.at("val/cat.jpg");
    EXPECT_FALSE(coco::has_usable_mask(image.instances.at(1), image)) << segmentation;
    coco::AveragePrecision precision;
    const Mask box_mask{4, 3, {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1}};
    precision.add(image, {{1, 0.5, coco::rasterize_mask(image.instances[0], image)}, {1, 0.9, box_mask}});
    EXPECT_NEAR(precision.compute_value().value(), 1, 1e-9) << segmentation;
  }
}

/// Maps each of `files` (relative to /data) to the id of its matching entry. An entry's id is its index in `names`.
std::map<std::string, std::int64_t> match_image_ids(const std::vector<std::string>& names,
                                                    const std::vector<std::string>& files) {
  coco::Annotations annotations;
  for (const std::string& name : names) annotations.images[name].id = std::ranges::find(names, name) - names.begin();
  ImageSet images{.directory = "/data"};
  for (const std::string& file : files) images.files.push_back(images.directory / file);
  std::map<std::string, std::int64_t> ids;
  for (const auto& [file, image] : coco::match_images(annotations, images))
    ids[file.lexically_relative("/data")] = image->id;
  return ids;
}

TEST(Coco, MatchesImagesByRelativePath) {
  using testing::ElementsAre;
  using testing::Pair;
  EXPECT_THAT(match_image_ids({"images/0.png"}, {"images/0.png", "masks/0.png"}), ElementsAre(Pair("images/0.png", 0)));
  EXPECT_THAT(match_image_ids({"b/0.png", "a/0.png"}, {"a/0.png", "b/0.png"}),
              ElementsAre(Pair("a/0.png", 1), Pair("b/0.png", 0)));
  EXPECT_THAT(match_image_ids({"/other/host/0.png"}, {"0.png"}), ElementsAre(Pair("0.png", 0)));
  EXPECT_THAT(match_image_ids({"0.png"}, {"val/0.png"}), ElementsAre(Pair("val/0.png", 0)));
  EXPECT_THAT(match_image_ids({"0.png"}, {"0.png", "masks/0.png"}), ElementsAre(Pair("0.png", 0)));
  EXPECT_THAT(match_image_ids({"other/0.png", "data/0.png"}, {"0.png"}), ElementsAre(Pair("0.png", 1)));
}

TEST(Coco, RejectsAmbiguousMatch) {
  EXPECT_THAT([] { match_image_ids({"0.png"}, {"images/0.png", "masks/0.png"}); },
              throws_input_error("both /data/images/0.png and"));
  EXPECT_THAT([] { match_image_ids({"a/0.png", "b/0.png"}, {"0.png"}); },
              throws_input_error("both a/0.png and b/0.png"));
}

TEST(Coco, AcceptsIdsOfAnyType) {
  for (const auto& [image_id, annotation_image_id] : {std::pair<json, json>{"7", 7}, {7, 7.0}, {"cat-a", "cat-a"}}) {
    json contents = make_coco_json();
    contents["images"][0]["id"] = image_id;
    contents["annotations"][0]["image_id"] = contents["annotations"][1]["image_id"] = annotation_image_id;
    EXPECT_EQ(parse_coco_json(contents).images.at("val/cat.jpg").instances.size(), 2) << image_id;
  }
}

TEST(Coco, ReportsErrorCauseAndLocation) {
  EXPECT_THAT(make_parse_call("/annotations/1/bbox", {1, 2}),
              throws_input_error("coco.json, entry 2 of annotations: \"bbox\" is not"));
  EXPECT_THAT(make_parse_call("/annotations/0/bbox/2", "2"), throws_input_error("a JSON string; expected a number"));

  EXPECT_THAT(make_parse_call("/annotations/0/segmentation", {1, 2, 3, 4}), throws_input_error("list of polygons"));
  EXPECT_THAT(make_parse_call("/annotations/0/segmentation/0/0", 1e12), throws_input_error("above the limit"));
  EXPECT_THAT(make_parse_call("/annotations/1/segmentation/size", {4, 3}), throws_input_error("the image is 4 x 3"));
  EXPECT_THAT(make_parse_call("/annotations/1/segmentation/counts/0", 4000), throws_input_error("do not add up"));
  EXPECT_THAT(make_parse_call("/annotations/1/segmentation/counts/0", -3), throws_input_error("negative"));
  EXPECT_THAT(make_parse_call("/images/0/width", nullptr), throws_input_error("\"width\" is missing"));
  EXPECT_THAT(make_parse_call("/images/1", make_coco_json()["images"][0]),
              throws_input_error("duplicate \"file_name\" val/cat.jpg"));
  EXPECT_THAT(make_parse_call("/images/0/id", 9), throws_input_error("has no \"annotations\""));
  EXPECT_THAT([] { parse_coco_json({{"shapes", 1}}); }, throws_input_error("not a COCO annotation file"));
  EXPECT_THAT([] { parse_coco_json(make_coco_json()["annotations"]); }, throws_input_error("as in detection results"));
  EXPECT_THAT([] { coco::parse_annotations("{\"images\": [", "cut.json"); }, throws_input_error("not valid JSON"));
  EXPECT_THAT([] { coco::parse_annotations(std::string(1000, '['), "deep.json"); }, throws_input_error("nested"));
}

TEST(Coco, KeepsTop100DetectionsPerImage) {
  coco::Annotations annotations = parse_coco_json(make_coco_json());
  json results;
  const auto add_results = [&] { coco::add_detections(results.dump(), "results.json", annotations); };
  results.push_back({{"image_id", 8}, {"category_id", 1}, {"bbox", {0, 0, 1, 1}}, {"score", 1}});
  EXPECT_THAT(add_results, throws_input_error("Pass results for the same images"));
  for (int i = 0; i < 150; ++i) {
    results.push_back({{"image_id", 7}, {"category_id", 1}, {"bbox", {i, 1, 2, 3}}, {"score", i / 150.0}});
  }
  add_results();
  const std::vector<coco::Detection>& detections = annotations.images.at("val/cat.jpg").detections;
  EXPECT_TRUE(annotations.has_detections);
  ASSERT_EQ(detections.size(), 100);
  EXPECT_EQ(detections.front().box, (Box{149, 1, 151, 4}));
  EXPECT_EQ(detections.back().box.left, 50);
}

TEST(Coco, HigherScoredFalsePositiveLowersPrecision) {
  const coco::ImageEntry image = parse_coco_json(make_coco_json()).images.at("val/cat.jpg");
  coco::AveragePrecision precision;
  EXPECT_FALSE(precision.compute_value());
  precision.add(image, {{1, 0.5, coco::rasterize_mask(image.instances[0], image)}, {1, 0.9, decode_rle("01;", 4, 3)}});
  EXPECT_DOUBLE_EQ(precision.compute_value().value(), 0.5);
}

}  // namespace

}  // namespace espalier::test
