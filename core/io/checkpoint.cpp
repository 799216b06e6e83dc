#include "core/io/checkpoint.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>
#include <nlohmann/json.hpp>
#include <ranges>
#include <stdexcept>

#include "core/common/hash.h"
#include "core/common/json.h"
#include "core/io/compressed_layer.h"
#include "core/io/model_directory.h"
#include "core/io/safetensors.h"
#include "core/io/tensor_reader.h"
#include "core/io/torch_file.h"

namespace espalier {
namespace {

constexpr std::uintptr_t kPageBytes = 4096;
/// The largest checkpoints have a few hundred shards, and a process opens a few models at once.
constexpr std::size_t kMaxMappings = 8192;

/// The signal handler reads these, so they are lock-free. A slot with a null `begin` is free.
struct MappingSlot {
  std::atomic<std::byte*> begin = nullptr;
  std::atomic<std::size_t> size = 0;
  std::atomic<bool> has_faulted = false;
};

std::array<MappingSlot, kMaxMappings> mapping_slots;
struct sigaction previous_action;

void handle_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  for (MappingSlot& slot : mapping_slots) {
    std::byte* const begin = slot.begin;
    const std::size_t size = slot.size;
    const auto offset = reinterpret_cast<std::uintptr_t>(info->si_addr) - reinterpret_cast<std::uintptr_t>(begin);
    if (begin == nullptr || offset >= size) continue;
    slot.has_faulted = true;
    const std::size_t page_offset = offset / kPageBytes * kPageBytes;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    if (mmap(begin + page_offset, size - page_offset, PROT_READ, kFlags, -1, 0) != MAP_FAILED) return;
  }
  sigaction(signal, &previous_action, nullptr);
  std::raise(signal);
}

void install_bus_error_handler() {
  struct sigaction action{};
  action.sa_sigaction = handle_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &previous_action);
}

struct PageReleaser {
  TensorView tensor;
  std::vector<std::shared_ptr<const MappedFile>> files;

  void operator()(const void*) const {
    for (const auto& file : files) file->release_pages(tensor.bytes);
  }
};

namespace fs = std::filesystem;

NamedTensors read_tensors(const std::shared_ptr<const MappedFile>& file) {
  constexpr std::size_t kSafetensorsHeaderStart = 8;
  const std::string_view contents = file->get_text();
  reject_lfs_pointer(contents, file->get_path().string());
  if (contents.starts_with("GGUF")) reject_gguf(file->get_path());
  if (contents.starts_with("PK\3\4")) return read_torch_archive(file);
  if (ByteReader(*file).at_offset(kSafetensorsHeaderStart).read<char>() == '{') return read_safetensors(file);
  if (contents.starts_with('\x80')) return read_legacy_torch_file(file);
  throw InputError("{} is neither a safetensors file nor a PyTorch checkpoint", file->get_path().string());
}

/// Returns the prefix that a training framework added to every tensor name: the text before a known root module.
std::string find_wrapper_prefix(const NamedTensors& tensors) {
  constexpr std::array kRootModules{"language_model.model.layers.0.",
                                    "model.language_model.layers.0.",
                                    "model.layers.0.",
                                    "model.decoder.layers.0.",
                                    "transformer.h.0.",
                                    "mask_decoder.iou_token."};
  for (const std::string& name : tensors | std::views::keys) {
    for (const std::string_view root : kRootModules) {
      const std::size_t start = name.find(root);
      if (start == 0 || (start != std::string::npos && name[start - 1] == '.')) return name.substr(0, start);
    }
  }
  const auto has_prefix = [](const std::string& name) { return name.starts_with("module."); };
  return std::ranges::all_of(tensors | std::views::keys, has_prefix) ? "module." : "";
}

/// Renames tensors in place. On a name collision a tensor keeps its old name, and is later rejected as unused.
void rename_tensors(NamedTensors& tensors, const auto& rename) {
  NamedTensors renamed;
  for (auto& [name, tensor] : tensors) {
    const std::string new_name = rename(name);
    renamed[renamed.contains(new_name) || (new_name != name && tensors.contains(new_name)) ? name : new_name] =
        std::move(tensor);
  }
  tensors = std::move(renamed);
}

void strip_wrappers(NamedTensors& tensors) {
  // torch.compile, FSDP and activation checkpointing wrap modules at any depth.
  rename_tensors(tensors, [](std::string name) {
    for (const std::string_view wrapper : {"_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."}) {
      while (name.contains(wrapper)) name.erase(name.find(wrapper), wrapper.size());
    }
    return name;
  });
  rename_tensors(tensors, [prefix = find_wrapper_prefix(tensors)](const std::string& name) {
    return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
  });
}

}  // namespace

class SourceGuard::ProtectedMapping {
 public:
  explicit ProtectedMapping(const std::filesystem::path& path) : file_(path) {
    static std::once_flag once;
    std::call_once(once, install_bus_error_handler);
    if (file_.get_bytes().empty()) return;
    for (MappingSlot& slot : mapping_slots) {
      std::byte* expected = nullptr;
      if (!slot.begin.compare_exchange_strong(expected, const_cast<std::byte*>(file_.get_bytes().data()))) continue;
      slot.size = file_.get_bytes().size();
      slot_ = &slot;
      return;
    }
    throw std::runtime_error(fmt::format("cannot map {}: {} files are mapped already", path.string(), kMaxMappings));
  }

  ProtectedMapping(const ProtectedMapping&) = delete;
  ProtectedMapping& operator=(const ProtectedMapping&) = delete;

  ~ProtectedMapping() {
    if (slot_ == nullptr) return;
    slot_->size = 0;
    slot_->has_faulted = false;
    slot_->begin = nullptr;
  }

  const MappedFile& get_file() const { return file_; }
  bool has_faulted() const { return slot_ != nullptr && slot_->has_faulted; }

 private:
  MappedFile file_;
  MappingSlot* slot_ = nullptr;
};

void SourceGuard::watch_file(const std::filesystem::path& path) {
  versions_.emplace_back(path, get_file_version(path));
}

std::shared_ptr<const MappedFile> SourceGuard::map_file(const std::filesystem::path& path) {
  watch_file(path);
  const auto& mapping = mappings_.emplace_back(std::make_shared<const ProtectedMapping>(path));
  return {mapping, &mapping->get_file()};
}

void SourceGuard::require_unchanged() const {
  for (const auto& [path, version] : versions_) {
    if (get_file_version(path) == version) continue;
    throw std::runtime_error(fmt::format(
        "the model changed while it was in use: {} was modified, replaced or removed. Restore it, or start again",
        path.string()));
  }
  for (const auto& mapping : mappings_) {
    if (!mapping->has_faulted()) continue;
    throw std::runtime_error(fmt::format("cannot read all of {}: I/O error", mapping->get_file().get_path().string()));
  }
}

TensorView borrow_tensor(TensorView tensor, const std::vector<std::shared_ptr<const MappedFile>>& files) {
  tensor.owner = {tensor.bytes.data(), PageReleaser{tensor, files}};
  return tensor;
}

void release_pages(const TensorView& tensor) {
  if (const auto* release = std::get_deleter<PageReleaser>(tensor.owner)) (*release)(nullptr);
}

Checkpoint::Checkpoint(const fs::path& model_path) {
  for (const fs::path& path : list_weight_files(fs::absolute(model_path))) {
    NamedTensors shard = read_tensors(files_.emplace_back(guard_.map_file(path)));
    tensors_.merge(shard);
    if (!shard.empty()) {
      throw InputError("{} is in both {} and another shard. Download the model again", shard.begin()->first,
                       path.string());
    }
  }
  if (tensors_.empty()) throw InputError("{} contains no tensors", model_path.string());
  directory_ = fs::is_directory(model_path) ? fs::absolute(model_path) : fs::absolute(model_path).parent_path();

  for (const fs::path& name : list_companion_files(directory_)) guard_.watch_file(directory_ / name);
  strip_wrappers(tensors_);

  for (const auto& [name, stored] : tensors_) layouts_[name] = get_layout(stored);
  packed_layers_ = find_packed_layers(
      tensors_, [files = files_](const TensorView& component) { return borrow_tensor(component, files); });
  for (const auto& [module, layer] : packed_layers_) {
    for (const auto& [name, layout] : get_packed_layouts(layer)) layouts_.erase(name);
    layouts_[module + ".weight"] = layer.weight;
  }
  quantized_sources_ = find_quantized_sources(tensors_);
  for (const auto& [name, source] : quantized_sources_) {
    for (const std::string& stored_name : {source.codes_name, source.scales_name}) layouts_.erase(stored_name);
    for (const std::string& inert_name : source.inert_names) layouts_.erase(inert_name);
    if (!layouts_.emplace(name, source.layout).second)
      throw InputError("the checkpoint has both {} and {}", name, source.codes_name);
  }
}

TensorView Checkpoint::load_tensor(const std::string& name) const {
  const auto packed = packed_layers_.find(name.substr(0, name.rfind('.')));
  if (packed != packed_layers_.end() && name.ends_with(".weight")) return decode_weight(packed->second);
  const auto found = quantized_sources_.find(name);
  if (found == quantized_sources_.end()) return borrow_tensor(tensors_.at(name), files_);
  const QuantizedSource& source = found->second;
  return dequantize_source(borrow_tensor(tensors_.at(source.codes_name), files_),
                           borrow_tensor(tensors_.at(source.scales_name), files_), source.layout.type);
}

TensorView Checkpoint::load_slice(const std::string& name, std::int64_t index) const {
  const auto borrow_slice = [&](const std::string& stored_name) {
    return borrow_tensor(select_slice(tensors_.at(stored_name), index), files_);
  };
  if (const auto found = quantized_sources_.find(name); found != quantized_sources_.end()) {
    const QuantizedSource& source = found->second;
    return dequantize_source(borrow_slice(source.codes_name), borrow_slice(source.scales_name), source.layout.type);
  }
  return tensors_.contains(name) ? borrow_slice(name) : select_slice(load_tensor(name), index);
}

std::string Checkpoint::hash_companion_files() const {
  std::string hashes;
  for (const fs::path& name : list_companion_files(directory_)) {
    if (name == kConfigFile || is_license_file(name)) continue;
    // Normalize JSON, so that the hash is independent of formatting and of the transformers version.
    std::string text(MappedFile(directory_ / name).get_text());
    if (nlohmann::json::accept(text) && name.extension() == ".json") {
      nlohmann::json json = parse_json(text, name);
      if (json.is_object()) json.erase("transformers_version");
      text = to_json_text(json);
    }
    std::erase(text, '\r');
    hashes += name.string() + compute_hash(text);
  }
  return compute_hash(hashes);
}

}  // namespace espalier
