#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/common/corpus.h"
#include "core/common/job.h"

namespace espalier::inputs {

/// Detects JSON Lines: the first two lines of `text`, or its only line, are JSON objects.
bool starts_with_json_records(std::string_view text);

struct RecordSource {
  std::string file_name;  ///< For error messages.
  std::string column;     ///< The key of each record's content. If empty, it is detected from known keys.
  bool is_table = false;  ///< Whether errors report row numbers instead of line numbers.
};

/// Reads JSON Lines or one JSON array. A record is a string, or an object with text, a chat, an instruction and its
/// response, or "input_ids". `corpus` keeps the records that precede an error.
void append_json_records(Corpus& corpus, std::string_view text, const RecordSource& source, const Job& job);

using Documents = std::vector<std::string>;

/// Maximum size of one corpus, after decompression.
inline constexpr std::size_t kMaxTextBytes = 256'000'000;

struct FileOptions {
  std::string column;  ///< Table column or JSON key. If empty, it is detected from known names.
  /// Reads a JSON or CSV file as plain text if its first record is not recognized. For directories of source files.
  bool allows_text_fallback = false;
};

/// Whether the extension is that of JSON or of a table.
bool has_record_extension(const std::string& file_name);

/// Parses `bytes` as plain text, JSON Lines, a JSON array, or a Parquet, Arrow or CSV table, and appends the contents
/// to `corpus`. Returns true for records and false for plain text.
bool append_file_contents(Corpus& corpus, std::string_view bytes, const std::string& file_name,
                          const FileOptions& options, const Job& job);

Documents read_documents(std::string_view bytes, const std::string& file_name, const Job& job);

}  // namespace espalier::inputs
