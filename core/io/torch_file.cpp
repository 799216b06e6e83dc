#include "core/io/torch_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <set>
#include <unordered_map>

#include "core/io/tensor_reader.h"

namespace espalier {
namespace {

constexpr std::string_view kEndRecordSignature = "PK\5\6";
constexpr std::string_view kLocatorSignature = "PK\6\7";
constexpr std::string_view kDirectorySignature = "PK\1\2";
constexpr std::size_t kMaxEndRecordSize = 22 + 0xffff;
constexpr std::size_t kLocatorSize = 20;
constexpr std::uint16_t kZip64Tag = 1;
constexpr std::uint32_t kZip64Sentinel = 0xffffffff;

struct ZipEntry {
  std::string name;
  bool is_compressed = false;
  std::uint64_t size = 0;
  std::uint64_t compressed_size = 0;
  std::uint64_t header_offset = 0;
};

std::uint64_t find_central_directory(const ByteReader& archive) {
  const std::string_view bytes = archive.get_remaining();
  const std::size_t tail_offset = bytes.size() - std::min(bytes.size(), kMaxEndRecordSize);
  const std::size_t offset_in_tail = bytes.substr(tail_offset).rfind(kEndRecordSignature);
  if (offset_in_tail == std::string_view::npos) archive.throw_truncated();
  const std::size_t end_record_offset = tail_offset + offset_in_tail;
  if (end_record_offset >= kLocatorSize &&
      bytes.substr(end_record_offset - kLocatorSize).starts_with(kLocatorSignature)) {
    const auto zip64_record_offset = archive.at_offset(end_record_offset - kLocatorSize + 8).read<std::uint64_t>();
    return archive.at_offset(zip64_record_offset).at_offset(48).read<std::uint64_t>();
  }
  return archive.at_offset(end_record_offset + 16).read<std::uint32_t>();
}

void read_zip64_fields(ByteReader extra_fields, ZipEntry& entry) {
  while (!extra_fields.get_remaining().empty()) {
    const auto tag = extra_fields.read<std::uint16_t>();
    const auto length = extra_fields.read<std::uint16_t>();
    if (tag == kZip64Tag) {
      for (std::uint64_t* field : {&entry.size, &entry.compressed_size, &entry.header_offset}) {
        if (*field == kZip64Sentinel) *field = extra_fields.read<std::uint64_t>();
      }
      return;
    }
    extra_fields.read_bytes(length);
  }
}

ZipEntry read_directory_entry(ByteReader& directory, const MappedFile& file) {
  ZipEntry entry;
  directory.read_bytes(10);  // The signature, versions and flags.
  entry.is_compressed = directory.read<std::uint16_t>() != 0;
  directory.read_bytes(8);  // The modification time and CRC-32.
  entry.compressed_size = directory.read<std::uint32_t>();
  entry.size = directory.read<std::uint32_t>();
  const auto name_length = directory.read<std::uint16_t>();
  const auto extra_length = directory.read<std::uint16_t>();
  const auto comment_length = directory.read<std::uint16_t>();
  directory.read_bytes(8);  // The disk number and file attributes.
  entry.header_offset = directory.read<std::uint32_t>();
  entry.name = directory.read_bytes(name_length);
  read_zip64_fields(ByteReader(file, directory.read_bytes(extra_length)), entry);
  directory.read_bytes(comment_length);
  return entry;
}

std::string_view get_entry_data(const ZipEntry& entry, const ByteReader& archive) {
  ByteReader header = archive.at_offset(entry.header_offset).at_offset(26);
  const std::size_t name_length = header.read<std::uint16_t>();
  const std::size_t extra_length = header.read<std::uint16_t>();
  return header.at_offset(name_length + extra_length).read_bytes(entry.size);
}

using Kind = PickleValue::Kind;
using PickleItems = std::vector<const PickleValue*>;

// One tensor needs about 30 opcodes.
constexpr int kMaxOpcodes = 4'000'000;

// clang-format off
enum class Opcode : std::uint8_t {
  mark = '(', empty_tuple = ')', stop = '.', binfloat = 'G', binint = 'J', binint1 = 'K', binint2 = 'M', none = 'N',
  binpersid = 'Q', reduce = 'R', short_binstring = 'U', binunicode = 'X', empty_list = ']', append = 'a', build = 'b',
  global = 'c', appends = 'e', binget = 'h', long_binget = 'j', binput = 'q', long_binput = 'r', setitem = 's',
  tuple = 't', setitems = 'u', empty_dict = '}', proto = 0x80, tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87,
  newtrue = 0x88, newfalse = 0x89, long1 = 0x8a, short_binunicode = 0x8c, stack_global = 0x93, memoize = 0x94,
  frame = 0x95, newobj = 0x81, binbytes = 'B', short_binbytes = 'C', empty_set = 0x8f, additems = 0x90,
  frozenset = 0x91,
};
// clang-format on

bool is_allowed_global(std::string_view module, std::string_view name) {
  if (module == "collections") return name == "OrderedDict";
  if (module == "torch") return name.ends_with("Storage");
  return module == "torch._utils" && (name == "_rebuild_tensor_v2" || name == "_rebuild_parameter");
}

class Unpickler {
 public:
  Unpickler(ByteReader& reader, std::deque<PickleValue>& values) : reader_(reader), values_(values) {}

  const PickleValue* run() {
    for (int count = 0; count < kMaxOpcodes; ++count) {
      const auto opcode = reader_.read<Opcode>();
      if (opcode == Opcode::stop) return &pop();
      if (!execute_scalar_opcode(opcode) && !execute_container_opcode(opcode) && !execute_memo_opcode(opcode))
        execute_object_opcode(opcode);
    }
    throw InputError("{} is not a checkpoint: its pickle has more than {} opcodes", reader_.get_file_name(),
                     kMaxOpcodes);
  }

 private:
  // clang-format off
  bool execute_scalar_opcode(Opcode opcode) {
    switch (opcode) {
      case Opcode::proto: reader_.read_bytes(1); break;
      case Opcode::frame: reader_.read_bytes(8); break;
      case Opcode::none: case Opcode::newtrue: case Opcode::newfalse: push({}); break;
      case Opcode::binfloat: reader_.read_bytes(8); push({}); break;
      case Opcode::binint: push_integer(reader_.read<std::int32_t>()); break;
      case Opcode::binint1: push_integer(reader_.read<std::uint8_t>()); break;
      case Opcode::binint2: push_integer(reader_.read<std::uint16_t>()); break;
      case Opcode::long1: push_long(reader_.read_bytes(reader_.read<std::uint8_t>())); break;
      case Opcode::binbytes: reader_.read_bytes(reader_.read<std::uint32_t>()); push({}); break;
      case Opcode::short_binbytes: reader_.read_bytes(reader_.read<std::uint8_t>()); push({}); break;
      case Opcode::binunicode: push_text(reader_.read<std::uint32_t>()); break;
      case Opcode::short_binstring: case Opcode::short_binunicode: push_text(reader_.read<std::uint8_t>()); break;
      default: return false;
    }
    return true;
  }

  bool execute_container_opcode(Opcode opcode) {
    switch (opcode) {
      case Opcode::mark: marks_.push_back(stack_.size()); break;
      case Opcode::empty_dict: push({.kind = Kind::dictionary}); break;
      case Opcode::empty_tuple: case Opcode::empty_list: case Opcode::empty_set: push_sequence({}); break;
      case Opcode::tuple: case Opcode::frozenset: push_sequence(pop_to_mark()); break;
      case Opcode::tuple1: push_sequence(pop_last(1)); break;
      case Opcode::tuple2: push_sequence(pop_last(2)); break;
      case Opcode::tuple3: push_sequence(pop_last(3)); break;
      case Opcode::append: extend_container(Kind::sequence, pop_last(1)); break;
      case Opcode::appends: case Opcode::additems: extend_container(Kind::sequence, pop_to_mark()); break;
      case Opcode::setitem: extend_container(Kind::dictionary, pop_last(2)); break;
      case Opcode::setitems: extend_container(Kind::dictionary, pop_to_mark()); break;
      default: return false;
    }
    return true;
  }

  bool execute_memo_opcode(Opcode opcode) {
    switch (opcode) {
      case Opcode::binput: put_memo(reader_.read<std::uint8_t>()); break;
      case Opcode::long_binput: put_memo(reader_.read<std::uint32_t>()); break;
      case Opcode::memoize: put_memo(memo_.size()); break;
      case Opcode::binget: get_memo(reader_.read<std::uint8_t>()); break;
      case Opcode::long_binget: get_memo(reader_.read<std::uint32_t>()); break;
      default: return false;
    }
    return true;
  }
  // clang-format on

  void execute_object_opcode(Opcode opcode) {
    if (opcode == Opcode::global) {
      const std::string_view module = read_line();
      push_global(module, read_line());
    } else if (opcode == Opcode::stack_global) {
      const PickleItems operands = pop_last(2);
      push_global(operands[0]->text, operands[1]->text);
    } else if (opcode == Opcode::reduce || opcode == Opcode::newobj) {
      const PickleItems operands = pop_last(2);
      push_call(*operands[0], *operands[1]);
    } else if (opcode == Opcode::binpersid) {
      push({.kind = Kind::persistent_id, .items = get_arguments(pop())});
    } else if (opcode == Opcode::build) {
      pop();  // Discards an object's state, or a state dict's _metadata (module versions only).
    } else {
      throw InputError("{} contains the unsupported pickle opcode {:#04x}. Save the model with save_pretrained",
                       reader_.get_file_name(), static_cast<int>(opcode));
    }
  }

  void push(PickleValue value) { stack_.push_back(&values_.emplace_back(std::move(value))); }
  void push_integer(std::int64_t integer) { push({.kind = Kind::integer, .integer = integer}); }
  void push_text(std::size_t length) { push({.kind = Kind::text, .text = reader_.read_bytes(length)}); }
  void push_sequence(PickleItems items) { push({.kind = Kind::sequence, .items = std::move(items)}); }

  void push_long(std::string_view bytes) {
    if (bytes.size() > sizeof(std::int64_t)) return push({});
    const bool is_negative = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0;
    std::int64_t integer = is_negative ? -1 : 0;
    std::ranges::copy(bytes, reinterpret_cast<char*>(&integer));
    push_integer(integer);
  }

  void push_global(std::string_view module, std::string_view name) {
    push({.kind = is_allowed_global(module, name) ? Kind::global : Kind::object, .text = name, .module = module});
  }

  void push_call(const PickleValue& callee, const PickleValue& arguments) {
    if (callee.kind == Kind::object) return push(callee);
    require(callee.kind == Kind::global);
    if (callee.text == "OrderedDict") return push({.kind = Kind::dictionary});
    push({.kind = Kind::call, .text = callee.text, .items = get_arguments(arguments)});
  }

  PickleItems get_arguments(const PickleValue& tuple) const {
    constexpr std::size_t kMaxArguments = 8;
    require(tuple.kind == Kind::sequence && tuple.items.size() <= kMaxArguments);
    return tuple.items;
  }

  std::string_view read_line() {
    const std::string_view line = reader_.read_bytes(reader_.get_remaining().find('\n'));
    reader_.read_bytes(1);
    return line;
  }

  PickleValue& get_top() const {
    require(!stack_.empty());
    return *stack_.back();
  }

  const PickleValue& pop() { return *pop_last(1).front(); }

  PickleItems pop_last(std::size_t count) {
    require(count <= stack_.size());
    PickleItems items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  PickleItems pop_to_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size());
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop_last(count);
  }

  void extend_container(Kind kind, const PickleItems& items) {
    if (get_top().kind == Kind::object) return;
    require(get_top().kind == kind && (kind == Kind::sequence || items.size() % 2 == 0));
    get_top().items.append_range(items);
  }

  void put_memo(std::size_t key) { memo_[key] = &get_top(); }

  void get_memo(std::size_t key) {
    require(memo_.contains(key));
    stack_.push_back(memo_.at(key));
  }

  void require(bool condition) const { reader_.require(condition, "its pickle is malformed"); }

  ByteReader& reader_;
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::size_t, PickleValue*> memo_;
};

using Storages = std::map<std::string, std::string_view>;

struct StorageClass {
  std::string_view name;
  DataType type;
};

constexpr std::array<StorageClass, 10> kStorageClasses{{{"DoubleStorage", DataType::f64},
                                                        {"FloatStorage", DataType::f32},
                                                        {"HalfStorage", DataType::f16},
                                                        {"BFloat16Storage", DataType::bf16},
                                                        {"LongStorage", DataType::i64},
                                                        {"IntStorage", DataType::i32},
                                                        {"ShortStorage", DataType::i16},
                                                        {"CharStorage", DataType::i8},
                                                        {"ByteStorage", DataType::u8},
                                                        {"BoolStorage", DataType::boolean}}};

/// A pickled tensor: _rebuild_tensor_v2(("storage", class, key, device, size), offset, shape, strides, ...).
class PickledTensor {
 public:
  PickledTensor(const PickleValue& call, const ByteReader& reader)
      : reader_(reader), call_(call.text == "_rebuild_parameter" ? get_item(call, 0, Kind::call) : call) {}

  std::string get_storage_key() const { return std::string(get_item(get_storage(), 2, Kind::text).text); }

  DataType get_dtype() const {
    const std::string_view name = get_item(get_storage(), 1, Kind::global).text;
    const auto* storage_class = std::ranges::find(kStorageClasses, name, &StorageClass::name);
    if (storage_class == kStorageClasses.end()) {
      throw InputError("{} contains a tensor of the unsupported storage type {}", reader_.get_file_name(), name);
    }
    return storage_class->type;
  }

  StridedTensor to_strided_tensor(std::string_view storage_bytes) const {
    const auto offset = static_cast<std::size_t>(get_item(call_, 1, Kind::integer).integer);
    reader_.require(offset <= storage_bytes.size() / get_element_size(get_dtype()),
                    "a tensor's storage offset is out of bounds");
    return {get_dtype(), get_integers(2), get_integers(3),
            storage_bytes.substr(offset * get_element_size(get_dtype()))};
  }

 private:
  const PickleValue& get_item(const PickleValue& parent, std::size_t index, Kind kind) const {
    reader_.require(index < parent.items.size() && parent.items[index]->kind == kind, "a tensor is malformed");
    return *parent.items[index];
  }

  const PickleValue& get_storage() const { return get_item(call_, 0, Kind::persistent_id); }

  std::vector<std::int64_t> get_integers(std::size_t argument_index) const {
    const PickleValue& tuple = get_item(call_, argument_index, Kind::sequence);
    std::vector<std::int64_t> numbers(tuple.items.size());
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = get_item(tuple, i, Kind::integer).integer;
    return numbers;
  }

  const ByteReader& reader_;
  const PickleValue& call_;
};

using StateDict = std::map<std::string, PickledTensor>;

[[noreturn]] void reject_object(const PickleValue& object, const ByteReader& reader) {
  throw InputError(
      "{} contains the Python object {:.80}.{:.80}; only tensors are read. If you trust the file, load it in Python "
      "and save its state_dict() with torch.save",
      reader.get_file_name(), object.module, object.text);
}

using DictionariesByPath = std::map<std::string, const PickleValue*>;

/// Adds `value` and its nested dictionaries to `found` if, like a state dict, they have tensors under dotted keys.
void find_state_dicts(const PickleValue& value, const std::string& path, int depth, DictionariesByPath& found,
                      std::set<const PickleValue*>& visited) {
  constexpr int kMaxDepth = 3;

  constexpr std::array<std::string_view, 4> kTrainingStateKeys{"optim", "sched", "callback", "rng"};
  if (value.kind != Kind::dictionary) return;
  for (std::size_t i = 0; i < value.items.size(); i += 2) {
    const std::string_view key = value.items[i]->text;
    if (value.items[i + 1]->kind == Kind::call && key.contains('.')) found[path] = &value;
    const bool is_training_state =
        std::ranges::any_of(kTrainingStateKeys, [&](auto substring) { return key.contains(substring); });
    if (value.items[i + 1]->kind != Kind::dictionary || depth == kMaxDepth || is_training_state) continue;
    if (visited.insert(value.items[i + 1]).second)
      find_state_dicts(*value.items[i + 1], fmt::format("{}[\"{:.80}\"]", path, key), depth + 1, found, visited);
  }
}

/// Returns the root dictionary, or the only state dict nested in a training checkpoint.
StateDict extract_state_dict(const Pickle& pickle, const ByteReader& reader) {
  DictionariesByPath candidates;
  std::set<const PickleValue*> visited{&pickle.get_root()};
  find_state_dicts(pickle.get_root(), "checkpoint", 0, candidates, visited);
  if (candidates.size() > 1) {
    throw InputError("{} contains several state dicts: {:.400}. Save only the one to compress, with torch.save",
                     reader.get_file_name(), fmt::format("{}", fmt::join(candidates | std::views::keys, ", ")));
  }
  StateDict tensors;
  const PickleValue& dictionary = candidates.empty() ? pickle.get_root() : *candidates.begin()->second;
  for (std::size_t i = 0; dictionary.kind == Kind::dictionary && i < dictionary.items.size(); i += 2) {
    const PickleValue& value = *dictionary.items[i + 1];
    if (value.kind == Kind::object) reject_object(value, reader);
    if (value.kind == Kind::call) tensors.emplace(dictionary.items[i]->text, PickledTensor(value, reader));
  }
  if (!tensors.empty()) return tensors;
  const auto object = std::ranges::find(pickle.get_values(), Kind::object, &PickleValue::kind);
  if (object != pickle.get_values().end()) reject_object(*object, reader);
  throw InputError("{} is not a model's state dict, and contains none. Save model.state_dict() with torch.save",
                   reader.get_file_name());
}

NamedTensors make_tensor_views(const StateDict& state_dict, const Storages& storages, const std::string& key_prefix,
                               const std::shared_ptr<const MappedFile>& file) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : state_dict) {
    const auto storage = storages.find(key_prefix + tensor.get_storage_key());
    ByteReader(*file).require(storage != storages.end(), fmt::format("the data of {} is missing", name));
    tensors[name] = make_tensor_view(tensor.to_strided_tensor(storage->second), name, file);
  }
  return tensors;
}

}  // namespace

std::map<std::string, std::string_view> read_zip_entries(const MappedFile& file) {
  const ByteReader archive(file);
  std::map<std::string, std::string_view> entries;
  for (ByteReader directory = archive.at_offset(find_central_directory(archive));
       directory.get_remaining().starts_with(kDirectorySignature);) {
    const ZipEntry entry = read_directory_entry(directory, file);
    if (entry.is_compressed) {
      throw InputError("{} is a compressed archive, which torch.save does not write. Extract it, and open its contents",
                       archive.get_file_name());
    }
    entries[entry.name] = get_entry_data(entry, archive);
  }
  return entries;
}

Pickle::Pickle(ByteReader& reader) : root_(Unpickler(reader, values_).run()) {}

NamedTensors read_torch_archive(const std::shared_ptr<const MappedFile>& file) {
  const Storages entries = read_zip_entries(*file);
  const auto pickle_entry =
      std::ranges::find_if(entries, [](const auto& entry) { return entry.first.ends_with("/data.pkl"); });
  if (pickle_entry == entries.end())
    throw InputError("{} is a zip archive, but not a PyTorch checkpoint", file->get_path().string());
  const std::string root = pickle_entry->first.substr(0, pickle_entry->first.rfind('/') + 1);
  if (const auto byte_order = entries.find(root + "byteorder");
      byte_order != entries.end() && byte_order->second != "little") {
    throw InputError("{} is big-endian. Save the model as safetensors", file->get_path().string());
  }
  ByteReader reader(*file, pickle_entry->second);
  const Pickle pickle(reader);
  return make_tensor_views(extract_state_dict(pickle, reader), entries, root + "data/", file);
}

NamedTensors read_legacy_torch_file(const std::shared_ptr<const MappedFile>& file) {
  ByteReader reader(*file);
  const Pickle magic_number(reader);
  if (magic_number.get_root().kind == Kind::object) reject_object(magic_number.get_root(), reader);
  if (reader.get_remaining().empty())
    throw InputError("{} is a pickle, but not a PyTorch checkpoint", reader.get_file_name());
  const Pickle protocol_version(reader);
  const Pickle system_info(reader);
  const Pickle contents(reader);
  const Pickle storage_keys(reader);

  const StateDict state_dict = extract_state_dict(contents, reader);
  std::map<std::string, DataType> types;
  for (const PickleValue& value : contents.get_values()) {
    if (value.kind != Kind::call) continue;
    const PickledTensor tensor(value, reader);
    types[tensor.get_storage_key()] = tensor.get_dtype();
  }
  Storages storages;
  for (const PickleValue* item : storage_keys.get_root().items) {
    const std::string key(item->text);
    if (!types.contains(key)) {
      throw InputError("{} contains more than a state dict. Save the model with save_pretrained",
                       reader.get_file_name());
    }
    const std::array length{reader.read<std::int64_t>()};
    storages[key] = reader.read_bytes(compute_byte_size(types.at(key), length).value_or(SIZE_MAX));
  }
  return make_tensor_views(state_dict, storages, "", file);
}

}  // namespace espalier
