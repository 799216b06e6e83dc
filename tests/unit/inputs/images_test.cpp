#include <QColorSpace>
#include <QImage>
#include <QStringEncoder>
#include <span>
#include <string>
#include <vector>

#include "app/inputs/images.h"
#include "core/common/files.h"
#include "tests/support/fixtures.h"

namespace espalier::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

class ImageInputTest : public testing::Test {
 protected:
  fs::path save_test_image(const QImage& image, const char* name, const char* format = nullptr) const {
    fs::path path = temp_directory.write(name, "");
    EXPECT_TRUE(image.save(QString::fromStdString(path.string()), format));
    return path;
  }

  static QImage make_solid_image(QImage::Format format, const QColor& color, const QSize& size = {1, 1}) {
    QImage image(size, format);
    image.fill(color);
    return image;
  }

  ScratchDirectory temp_directory;
};

TEST_F(ImageInputTest, CompositesAlphaOverWhite) {
  EXPECT_THAT(load_image(save_test_image(make_solid_image(QImage::Format_ARGB32, {0, 0, 0, 0}), "clear.png")).pixels,
              ElementsAre(255, 255, 255));
  EXPECT_THAT(load_image(save_test_image(make_solid_image(QImage::Format_ARGB32, {255, 0, 0, 51}), "faint.png")).pixels,
              ElementsAre(255, 204, 204));
}

TEST_F(ImageInputTest, Scales16BitSamples) {
  EXPECT_THAT(load_image(save_test_image(make_solid_image(QImage::Format_RGBA64, {10, 128, 250}), "deep.png")).pixels,
              ElementsAre(10, 128, 250));
  QImage gray(1, 1, QImage::Format_Grayscale16);
  *reinterpret_cast<std::uint16_t*>(gray.bits()) = 0x8080;
  EXPECT_THAT(load_image(save_test_image(gray, "grey.png")).pixels, ElementsAre(128, 128, 128));
}

TEST_F(ImageInputTest, AppliesColorProfile) {
  QImage linear = make_solid_image(QImage::Format_RGB32, {55, 55, 55});
  linear.setColorSpace(QColorSpace::SRgbLinear);
  EXPECT_THAT(load_image(save_test_image(linear, "linear.png")).pixels, ElementsAre(128, 128, 128));
}

TEST_F(ImageInputTest, DetectsFormatFromContent) {
  const Image image =
      load_image(save_test_image(make_solid_image(QImage::Format_RGB32, Qt::blue, {3, 2}), "photo@2x.jpg", "png"));
  EXPECT_EQ(image.width, 3);
  ASSERT_EQ(image.pixels.size(), 18);
  EXPECT_THAT(std::span(image.pixels).last(3), ElementsAre(0, 0, 255));
}

TEST_F(ImageInputTest, Loads50Megapixels) {
  const Image image =
      load_image(save_test_image(make_solid_image(QImage::Format_Grayscale8, Qt::white, {8660, 5774}), "large.jpg"));
  EXPECT_EQ(image.pixels.size(), 3U * 8660 * 5774);
  EXPECT_EQ(image.pixels.back(), 255);
}

TEST_F(ImageInputTest, RejectsOversizedImageFromHeader) {
  EXPECT_THAT([&] { load_image(temp_directory.write("vast.ppm", "P6 20000 20000 255\n")); },
              throws_input_error("vast.ppm is 20000 x 20000, above the limit of 120 megapixels"));
}

TEST_F(ImageInputTest, RejectsTruncatedFileAndAcceptsTrailingData) {
  for (const char* name : {"whole.jpg", "whole.png"}) {
    const MappedFile original(save_test_image(make_solid_image(QImage::Format_RGB32, Qt::red, {400, 400}), name));
    EXPECT_EQ(
        load_image(temp_directory.write("with a film.jpg", std::string(original.get_text()) + "ftyp\xFF\xDA")).width,
        400);
    for (const std::size_t truncated_size : {std::size_t{0}, std::size_t{30}, original.get_text().size() * 3 / 4}) {
      EXPECT_THAT([&] { load_image(temp_directory.write("cut.jpg", original.get_text().substr(0, truncated_size))); },
                  testing::AnyOf(throws_input_error("cut.jpg is corrupt"), throws_input_error("cut.jpg is truncated")));
    }
  }
}

TEST_F(ImageInputTest, SkipsAndCountsNonImageFiles) {
  for (const char* name : {"set/b.JPG", "set/sub/c.png", "set/a.jpeg", "set/._a.jpeg", "set/.DS_Store", "set/notes.txt",
                           "set/.thumbnails/a.png"}) {
    temp_directory.write(name, "");
  }
  const ImageSet images = list_images((temp_directory / "set/").string());
  const fs::path directory = fs::canonical(temp_directory / "set");
  EXPECT_EQ(images.name, "set");
  EXPECT_THAT(images.files, ElementsAre(directory / "a.jpeg", directory / "b.JPG", directory / "sub/c.png"));
  EXPECT_EQ(images.skipped_file_count, 3);
  EXPECT_THAT(list_images(directory / "b.JPG").files, ElementsAre(directory / "b.JPG"));

  temp_directory.write("raw/a.CR2", "");
  EXPECT_THAT([&] { list_images(temp_directory / "raw"); }, throws_input_error("no images, only other files (.cr2)"));
  EXPECT_THAT([&] { list_images(temp_directory / "none"); }, throws_input_error("there is no directory"));
}

TEST_F(ImageInputTest, SavesMaskAsBinaryPng) {
  save_mask({3, 2, {0, 1, 0, 0, 0, 1}}, temp_directory / "new/mask.png");
  const QImage saved(QString::fromStdString((temp_directory / "new/mask.png").string()));
  EXPECT_EQ(saved.format(), QImage::Format_Grayscale8);
  EXPECT_THAT(std::span(saved.scanLine(0), 3), ElementsAre(0, 255, 0));
  EXPECT_THAT(std::span(saved.scanLine(1), 3), ElementsAre(0, 0, 255));
  EXPECT_THAT([&] { save_mask({1, 1, {0}}, temp_directory / "new"); }, throws_input_error("is a directory"));
  EXPECT_THAT([&] { save_mask({1, 1, {0}}, temp_directory / "new/mask.png"); }, throws_input_error("already exists"));
}

TEST_F(ImageInputTest, ReadsAnnotationsInAnyEncoding) {
  const QString text =
      "{\"images\": [{\"id\": 1, \"file_name\": \"고양이.jpg\", \"width\": 2, \"height\": 2}],\r\n\"annotations\": "
      "[{\"image_id\": 1, \"category_id\": 1, \"bbox\": [0, 0, 2, 2], \"segmentation\": [[0, 0, 2, 0, 2, 2]]}]}\r\n";
  for (const auto encoding : {QStringConverter::Utf8, QStringConverter::Utf16LE, QStringConverter::Utf16BE}) {
    const QByteArray bytes = QStringEncoder(encoding, QStringConverter::Flag::WriteBom)(text);
    const coco::Annotations annotations = load_annotations(temp_directory.write("coco.json", bytes.toStdString()), {});
    EXPECT_EQ(annotations.images.at("고양이.jpg").instances.size(), 1);
  }
  EXPECT_THAT([] { load_annotations({}, "results.json"); }, throws_input_error("only by id"));
  fs::resize_file(temp_directory / "coco.json", 1'100'000'000);
  EXPECT_THAT([&] { load_annotations(temp_directory / "coco.json", {}); },
              throws_input_error("above the limit of 1 GB"));
}

}  // namespace
}  // namespace espalier::test
