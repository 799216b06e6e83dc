#include "app/inputs/images.h"

#include <fmt/ranges.h>

#include <QBuffer>
#include <QColorSpace>
#include <QImage>
#include <QImageReader>
#include <QPainter>
#include <QtEndian>
#include <algorithm>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "app/inputs/decoding.h"
#include "core/common/atomic_files.h"
#include "core/common/files.h"

namespace espalier {
namespace {

constexpr std::int64_t kMaxMegapixels = 120;
constexpr int kMaxBytesPerPixel = 16;

/// libjpeg fills missing scanlines with gray, and Qt reports no error.
bool is_jpeg_truncated(std::string_view bytes) {
  constexpr std::string_view kStartOfScan = "\xFF\xDA";
  constexpr std::string_view kEndOfImage = "\xFF\xD9";
  // Skip the segments before the scan, because an embedded thumbnail has its own end-of-image marker.
  bytes.remove_prefix(2);
  while (bytes.size() >= 4 && bytes.front() == '\xFF' && !bytes.starts_with(kStartOfScan)) {
    const std::size_t length = bytes[1] == '\xFF' ? 1 : 2 + qFromBigEndian<quint16>(&bytes[2]);
    bytes.remove_prefix(std::min(length, bytes.size()));
  }
  return !bytes.contains(kEndOfImage);
}

QImage decode_image(std::string_view bytes, const std::string& file_name) {
  reject_lfs_pointer(bytes, file_name);
  QByteArray data = QByteArray::fromRawData(bytes.data(), static_cast<qsizetype>(bytes.size()));
  QBuffer buffer(&data);
  buffer.open(QIODevice::ReadOnly);
  QImageReader reader(&buffer);
  reader.setAutoTransform(true);
  if (!reader.canRead()) {
    throw InputError("{} is corrupt, or is not in a supported image format. Save it as JPEG or PNG", file_name);
  }
  if (const QSize size = reader.size(); std::int64_t{size.width()} * size.height() > kMaxMegapixels * 1'000'000) {
    throw InputError("{} is {} x {}, above the limit of {} megapixels. Scale it down", file_name, size.width(),
                     size.height(), kMaxMegapixels);
  }
  if (reader.format() == "jpeg" && is_jpeg_truncated(bytes)) {
    throw InputError("{} is truncated. Copy it again, or remove it", file_name);
  }
  static std::once_flag once;
  std::call_once(once, QImageReader::setAllocationLimit, kMaxMegapixels * kMaxBytesPerPixel);
  QImage image = reader.read();
  if (image.isNull()) {
    throw InputError("{} is corrupt ({}). Copy it again, or remove it", file_name, reader.errorString().toStdString());
  }
  return image;
}

QImage to_opaque_srgb(QImage image) {
  const QColorSpace color_space = image.colorSpace();
  image.convertTo(image.hasAlphaChannel() ? QImage::Format_ARGB32 : QImage::Format_RGB32);
  if (color_space.isValid()) image.applyColorTransform(color_space.transformationToColorSpace(QColorSpace::SRgb));
  if (image.hasAlphaChannel()) {
    QPainter painter(&image);
    painter.setCompositionMode(QPainter::CompositionMode_DestinationOver);
    painter.fillRect(image.rect(), Qt::white);
  }
  return std::move(image).convertToFormat(QImage::Format_RGB888);
}

namespace fs = std::filesystem;

constexpr std::size_t kMaxImageFiles = 1'000'000;
constexpr std::size_t kMaxReportedExtensions = 5;

std::string get_lowercase_extension(const fs::path& file) {
  return QString::fromStdString(file.extension().string()).toLower().toStdString();
}

bool is_hidden(const fs::path& path) {
  return path.filename().string().starts_with('.');
}

void collect_image_files(const fs::path& directory, ImageSet& images) {
  const std::vector<std::string> supported_extensions = get_image_extensions();
  std::set<std::string> skipped_extensions;
  for (auto entry = fs::recursive_directory_iterator(directory); entry != fs::end(entry); ++entry) {
    if (entry->is_directory()) {
      if (is_hidden(*entry)) entry.disable_recursion_pending();
      continue;
    }
    // Filter by extension instead of content, so that a corrupt image causes an error and is not skipped.
    const std::string extension = get_lowercase_extension(*entry);
    if (!is_hidden(*entry) && std::ranges::contains(supported_extensions, extension)) {
      images.files.push_back(*entry);
    } else {
      ++images.skipped_file_count;
      if (!extension.empty() && skipped_extensions.size() < kMaxReportedExtensions)
        skipped_extensions.insert(extension);
    }
    if (images.files.size() + images.skipped_file_count > kMaxImageFiles) {
      throw InputError("{} contains more than {} files. Use a smaller directory", directory.string(), kMaxImageFiles);
    }
  }
  if (images.files.empty()) {
    const std::string skipped_summary = fmt::format(", only other files ({})", fmt::join(skipped_extensions, ", "));
    throw InputError("{} has no images{}. Supported extensions: {}", directory.string(),
                     skipped_extensions.empty() ? "" : skipped_summary,
                     fmt::format("{}", fmt::join(supported_extensions, ", ")));
  }
  std::ranges::sort(images.files);
}

constexpr std::size_t kMaxCocoBytes = 1'000'000'000;

std::string read_coco_text(const std::string& path, const Job& job) {
  const MappedFile file(path);
  if (file.get_text().size() > kMaxCocoBytes) {
    throw InputError("{} is {}, above the limit of {} for a COCO file. Keep only the images that you use", path,
                     format_byte_size(file.get_text().size()), format_byte_size(kMaxCocoBytes));
  }
  return inputs::decode_text(file.get_text(), path, job);
}

}  // namespace

Image load_image(const std::filesystem::path& file) {
  const QImage decoded = to_opaque_srgb(decode_image(MappedFile(file).get_text(), file.string()));
  if (decoded.isNull()) throw InputError("there is not enough memory for {}", file.string());
  Image image{.width = decoded.width(), .height = decoded.height()};
  const std::size_t row_bytes = std::size_t{3} * image.width;
  image.pixels.reserve(row_bytes * image.height);
  for (int y = 0; y < image.height; ++y) {
    image.pixels.insert(image.pixels.end(), decoded.scanLine(y), decoded.scanLine(y) + row_bytes);
  }
  return image;
}

void save_mask(const Mask& mask, const std::filesystem::path& file, OverwritePolicy on_existing) {
  QImage image(mask.pixels.data(), mask.width, mask.height, mask.width, QImage::Format_Indexed8);
  image.setColorTable({qRgb(0, 0, 0), qRgb(255, 255, 255)});
  QBuffer png;
  if (!image.convertToFormat(QImage::Format_Grayscale8).save(&png, "png")) {
    throw std::runtime_error("cannot encode the mask");
  }
  write_output_file(file, std::string_view(png.data().constData(), png.data().size()), on_existing);
}

std::vector<std::string> get_image_extensions() {
  std::vector<std::string> extensions{".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".ppm", ".pgm"};
  for (const char* format : {"tif", "tiff", "webp", "heic", "avif"}) {
    if (QImageReader::supportedImageFormats().contains(format)) extensions.push_back(std::string(".") + format);
  }
  return extensions;
}

ImageSet list_images(const std::string& source) {
  const fs::path path = resolve_path(source);
  ImageSet images{.name = path.filename(), .load = load_image};
  try {
    if (!fs::exists(path)) throw InputError("there is no directory or image at {}", source);
    if (fs::is_directory(path)) {
      images.directory = path;
      collect_image_files(path, images);
    } else {
      images.directory = path.parent_path();
      images.files = {path};
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError("cannot read all of {}: {}", source, error.code().message());
  }
  return images;
}

coco::Annotations load_annotations(const std::string& annotations_path, const std::string& detections_path,
                                   const Job& job) {
  if (annotations_path.empty()) {
    if (detections_path.empty()) return {};
    throw InputError("--detections requires --annotations, because COCO results identify images only by id");
  }
  coco::Annotations result = coco::parse_annotations(read_coco_text(annotations_path, job), annotations_path, job);
  if (!detections_path.empty())
    coco::add_detections(read_coco_text(detections_path, job), detections_path, result, job);
  return result;
}

}  // namespace espalier
