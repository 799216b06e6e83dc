#include "app/inputs/documents.h"

#include <fmt/ranges.h>

#include <QFileInfo>
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <utility>

#include "app/inputs/chat_records.h"
#include "app/inputs/decoding.h"
#include "core/common/files.h"
#include "core/common/json.h"
#include "core/common/python_script.h"

namespace espalier::inputs {
namespace {

using json = Record;

constexpr int kMaxDepth = 64;

std::string_view trim_leading_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t\n"), text.size()));
}

std::string_view get_first_line(std::string_view text) {
  return text.substr(0, text.find('\n'));
}

/// Streams JSON records into a corpus. Only their text and tokens are kept in memory.
class RecordReader {
 public:
  RecordReader(Corpus& corpus, const RecordSource& source, const Job& job)
      : corpus_(corpus), source_(source), job_(job) {}

  /// `json_text` is one record or an array of records. `line_number` is 1-based, or 0 for the whole file.
  void parse_records(std::string_view json_text, std::size_t line_number) {
    line_number_ = line_number;
    const int record_depth = line_number == 0 && trim_leading_space(json_text).starts_with('[') ? 1 : 0;
    const auto on_event = [&](int depth, json::parse_event_t event, json& value) {
      using Event = json::parse_event_t;
      job_.throw_if_stopped();
      if (depth > kMaxDepth) throw InputError("{} is nested more than {} levels deep", get_location(), kMaxDepth);
      const bool ends_value = event == Event::object_end || event == Event::array_end || event == Event::value;
      if (depth != record_depth || !ends_value) return true;
      read_record(value);
      ++record_count_;
      return false;
    };
    try {
      std::ignore = json::parse(json_text, on_event);
    } catch (const json::exception& error) {
      throw InputError("{} is not valid JSON: {:.200}", get_location(), get_json_error_message(error));
    }
  }

  /// Appends the pending consecutive single-message records as one chat.
  void flush_chat() {
    if (!pending_messages_.empty()) add_chat(std::exchange(pending_messages_, json::array()), {});
  }

 private:
  std::string get_location() const {
    return line_number_ > 0
               ? fmt::format("{} {} of {}", source_.is_table ? "row" : "line", line_number_, source_.file_name)
               : fmt::format("record {} of {}", record_count_ + 1, source_.file_name);
  }

  void read_record(const json& record) {
    if (source_.column.empty() && is_message(record) && find_field(record, {"text"}) == nullptr) {
      pending_messages_.push_back(record);
      return;
    }
    flush_chat();
    if (!record.is_object()) return add_value(record, {});
    if (!source_.column.empty()) {
      if (!record.contains(source_.column)) reject_record(record, fmt::format("has no \"{}\"", source_.column));
      return add_value(record[source_.column], record);
    }
    if (const json* ids = find_field(record, {"input_ids"})) return add_token_row(*ids, record);
    // If a record has both "text" and messages, "text" is the pre-rendered chat and takes precedence.
    const json* text = find_field(record, {"text"});
    const json* content = find_field(record, {"content"});
    if (text != nullptr && content != nullptr)
      reject_record(record, R"(has both "text" and "content", and is ambiguous)");
    if (text != nullptr) return add_document(*text);
    if (const json* messages = find_field(record, {"messages", "conversations", "conversation"})) {
      return add_chat(*messages, record);
    }
    if (std::optional<Conversation> chat = read_instruction(record, get_location()))
      return corpus_.conversations.push_back(std::move(*chat));
    if (content != nullptr) return add_document(*content);
    if (!has_null_content(record))
      reject_record(record, R"(has no "text", "messages", "input_ids" or prompt and response)");
  }

  /// Whether `record` has a known schema whose content fields are null.
  static bool has_null_content(json record) {
    for (json& value : record) {
      if (value.is_null()) value = "";
    }
    return find_field(record, {"text", "content", "messages", "conversations", "conversation", "input_ids"}) !=
               nullptr ||
           read_instruction(record, {}).has_value();
  }

  [[noreturn]] void reject_record(const json& record, std::string_view problem) const {
    std::vector<std::string> keys;
    for (const auto& entry : record.items()) keys.push_back(entry.key());
    throw InputError("{} {}. Choose the column that holds the text (--calibration-column, --eval-column): {:.200}",
                     get_location(), problem, fmt::format("{}", fmt::join(keys, ", ")));
  }

  void add_value(const json& value, const json& record) {
    if (!value.is_array() || value.empty()) return add_document(value);
    if (is_message(value[0])) return add_chat(value, record);
    if (!record.is_object()) return add_document(value);
    add_token_row(value, record);
  }

  void add_document(const json& text) {
    if (text.is_null()) return;
    if (!text.is_string()) throw InputError("{} has a JSON {} instead of text", get_location(), text.type_name());
    corpus_.documents.push_back(text);
  }

  void add_chat(const json& messages, const json& record) {
    if (!is_empty_value(messages)) corpus_.conversations.push_back(read_chat(messages, record, get_location()));
  }

  void add_token_row(const json& ids, const json& record) {
    const auto is_id = [](const json& id) { return id.is_number_unsigned() && id.get<std::uint64_t>() <= INT32_MAX; };
    if (!ids.is_array() || !std::all_of(ids.begin(), ids.end(), is_id)) {
      throw InputError(R"("input_ids" of {} is not a flat list of token ids)", get_location());
    }
    const json* mask = find_field(record, {"attention_mask"});
    if (mask != nullptr && (!mask->is_array() || mask->size() != ids.size())) {
      throw InputError(R"("attention_mask" of {} is not a list of {} values, as "input_ids" is)", get_location(),
                       ids.size());
    }
    std::vector<std::int32_t> row;
    for (std::size_t index = 0; index < ids.size(); ++index) {
      if (mask == nullptr || ((*mask)[index] != 0 && (*mask)[index] != false)) row.push_back(ids[index]);
    }
    if (!row.empty()) corpus_.token_sequences.push_back(std::move(row));
  }

  Corpus& corpus_;
  const RecordSource& source_;
  const Job& job_;
  std::size_t line_number_ = 0;
  std::size_t record_count_ = 0;
  json pending_messages_ = json::array();
};

}  // namespace

bool starts_with_json_records(std::string_view text) {
  const auto is_object = [](std::string_view line) { return line.starts_with('{') && json::accept(line); };
  const std::string_view start = trim_leading_space(text);
  const std::string_view second_line = get_first_line(trim_leading_space(start.substr(get_first_line(start).size())));
  return is_object(get_first_line(start)) && (second_line.empty() || is_object(second_line));
}

void append_json_records(Corpus& corpus, std::string_view text, const RecordSource& source, const Job& job) {
  RecordReader reader(corpus, source, job);
  const std::string_view start = trim_leading_space(text);
  const std::string_view rest = trim_leading_space(start.substr(get_first_line(start).size()));
  const bool has_array_per_line = rest.starts_with('[') && json::accept(get_first_line(start));
  if ((start.starts_with('[') && !has_array_per_line) || get_first_line(start) == "{") {
    reader.parse_records(std::exchange(text, {}), 0);
  }
  for (std::size_t line_number = 1; !text.empty(); ++line_number) {
    const std::string_view line = get_first_line(text);
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (!trim_leading_space(line).empty()) reader.parse_records(line, line_number);
  }
  reader.flush_chat();
}

}  // namespace espalier::inputs

namespace espalier {

/// Returns the embedded source of read_table.py.
std::string_view get_read_table_script();

}  // namespace espalier

namespace espalier::inputs {
namespace {

using namespace std::string_view_literals;

constexpr const char* kDecompressHint = "Decompress it first; only gzip is supported";

struct UnsupportedFormat {
  std::string_view signature;
  const char* name;
  const char* hint;
};

constexpr std::array kUnsupportedFormats{
    UnsupportedFormat{"%PDF-", "a PDF file", "Save it as plain text"},
    UnsupportedFormat{"PK\x03\x04", "a zip archive or an office document", "Extract it, or save it as plain text"},
    UnsupportedFormat{"\x28\xB5\x2F\xFD", "compressed with zstd", kDecompressHint},
    UnsupportedFormat{"\xFD\x37zXZ", "compressed with xz", kDecompressHint},
};

void reject_unsupported_format(std::string_view bytes, const std::string& name) {
  reject_lfs_pointer(bytes, name);
  for (const UnsupportedFormat& format : kUnsupportedFormats) {
    if (bytes.starts_with(format.signature)) throw InputError("{} is {}. {}", name, format.name, format.hint);
  }
}

/// Detects the format by its magic bytes, and returns the format argument for read_table.py.
std::optional<std::string> find_binary_table_format(std::string_view bytes) {
  if (bytes.starts_with("PAR1")) return "parquet";
  if (bytes.starts_with("ARROW1\0"sv)) return "arrow";
  if (bytes.starts_with("\xFF\xFF\xFF\xFF")) return "arrow-stream";
  return std::nullopt;
}

void append_table_records(Corpus& corpus, std::string_view bytes, const std::string& format, RecordSource source,
                          const Job& job) {
  const std::string rows =
      run_python_script(get_read_table_script(), {format, std::to_string(kMaxTextBytes), source.column}, bytes,
                        fmt::format("cannot read the {} table {}", format, source.file_name), job);
  source.is_table = true;
  append_json_records(corpus, rows, source, job);
}

std::size_t count_records(const Corpus& corpus) {
  return corpus.documents.size() + corpus.conversations.size() + corpus.token_sequences.size();
}

QString get_content_extension(const std::string& file_name) {
  const QFileInfo file(QString::fromStdString(file_name).toLower());
  return file.suffix() == "gz" ? QFileInfo(file.completeBaseName()).suffix() : file.suffix();
}

void normalize_line_endings(std::string& text) {
  if (!text.contains('\r')) return;
  auto output = text.begin();
  char previous = 0;
  for (const char character : text) {
    if (previous != '\r' || character != '\n') *output++ = character == '\r' ? '\n' : character;
    previous = character;
  }
  text.erase(output, text.end());
}

}  // namespace

bool has_record_extension(const std::string& file_name) {
  static const QStringList extensions{"json", "jsonl", "ndjson", "csv", "tsv", "parquet", "arrow", "feather"};
  return extensions.contains(get_content_extension(file_name));
}

bool append_file_contents(Corpus& corpus, std::string_view bytes, const std::string& file_name,
                          const FileOptions& options, const Job& job) {
  reject_unsupported_format(bytes, file_name);
  const RecordSource source{file_name, options.column};
  const std::size_t document_count = corpus.documents.size();
  const std::size_t record_count = count_records(corpus);
  const auto normalize_new_documents = [&] {
    std::ranges::for_each(std::span(corpus.documents).subspan(document_count), normalize_line_endings);
  };
  if (const std::optional<std::string> format = find_binary_table_format(bytes)) {
    append_table_records(corpus, bytes, *format, source, job);
    normalize_new_documents();
    return true;
  }

  std::string text = decode_text(bytes, file_name, job);
  job.throw_if_stopped();
  normalize_line_endings(text);
  const QString extension = get_content_extension(file_name);
  if (has_record_extension(file_name) || starts_with_json_records(text)) {
    try {
      if (extension == "csv" || extension == "tsv") {
        append_table_records(corpus, text, "csv", source, job);
      } else {
        append_json_records(corpus, text, source, job);
      }
      normalize_new_documents();
      return true;
    } catch (const InputError&) {
      const bool is_data_file = extension == "jsonl" || extension == "ndjson" || count_records(corpus) > record_count;
      if (!options.allows_text_fallback || is_data_file) throw;
    }
  }
  if (!text.empty()) corpus.documents.push_back(std::move(text));
  return false;
}

Documents read_documents(std::string_view bytes, const std::string& file_name, const Job& job) {
  Corpus corpus;
  append_file_contents(corpus, bytes, file_name, {}, job);
  return std::move(corpus.documents);
}

}  // namespace espalier::inputs
