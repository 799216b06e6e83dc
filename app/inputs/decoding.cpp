#include "app/inputs/decoding.h"

#define ZLIB_CONST
#include <zlib.h>

#include <QStringDecoder>
#include <algorithm>
#include <memory>
#include <new>

namespace espalier::inputs {
namespace {

constexpr std::size_t kChunkBytes = 1U << 20U;
constexpr int kGzipWindowBits = MAX_WBITS + 16;

}  // namespace

bool is_gzip(std::string_view bytes) {
  return bytes.starts_with("\x1F\x8B");
}

GzipOutput decompress_gzip(std::string_view compressed, std::size_t max_bytes, const std::string& file_name,
                           const Job& job) {
  z_stream stream{};
  if (inflateInit2(&stream, kGzipWindowBits) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> stream_guard(&stream, inflateEnd);

  GzipOutput result;
  std::string chunk(kChunkBytes, '\0');
  while (!result.is_complete && result.bytes.size() <= max_bytes) {
    job.throw_if_stopped();
    const std::size_t input_bytes = std::min(compressed.size(), kChunkBytes);
    stream.next_in = reinterpret_cast<const Bytef*>(compressed.data());
    stream.avail_in = static_cast<uInt>(input_bytes);
    stream.next_out = reinterpret_cast<Bytef*>(chunk.data());
    stream.avail_out = kChunkBytes;
    const int status = inflate(&stream, Z_NO_FLUSH);
    if (status == Z_BUF_ERROR) break;
    if (status != Z_OK && status != Z_STREAM_END) throw InputError("{} is a corrupt gzip file", file_name);
    compressed.remove_prefix(input_bytes - stream.avail_in);
    result.bytes.append(chunk, 0, kChunkBytes - stream.avail_out);
    if (status == Z_STREAM_END) {
      // Concatenated gzip files contain several streams.
      result.is_complete = !is_gzip(compressed);
      inflateReset(&stream);
    }
  }
  return result;
}

// Uses QStringDecoder directly, because QTextStream does not report decoding errors.
std::string decode_text(std::string_view bytes, const std::string& file_name, const Job& job) {
  QStringDecoder decoder(QStringConverter::encodingForData(bytes).value_or(QStringConverter::Utf8),
                         QStringConverter::Flag::Stateless);
  const QString text = decoder(bytes);
  job.throw_if_stopped();
  if (text.contains(QChar::Null)) {
    throw InputError("{} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8", file_name);
  }
  if (decoder.hasError()) {
    const qsizetype line_number = text.left(text.indexOf(QChar::ReplacementCharacter)).count('\n') + 1;
    throw InputError("{} is not valid {} at line {}. Save it as UTF-8", file_name, decoder.name(), line_number);
  }
  return text.toStdString();
}

}  // namespace espalier::inputs
