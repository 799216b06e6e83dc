#include "core/project/project_files.h"

#include <nlohmann/json.hpp>

#include "core/common/errors.h"
#include "core/common/json.h"
#include "core/project/hdf5_node.h"
#include "core/project/migration.h"
#include "core/project/run_artifact.h"
#include "core/project/stored_layer.h"

namespace espalier::project_files {
namespace {

namespace fs = std::filesystem;
using hdf5::Node;

constexpr const char* kRunFile = "run.h5";
constexpr const char* kMetadataFile = "notes.h5";
constexpr const char* kSamKind = "sam";
constexpr const char* kFormatName = "espalier project";
/// One table per kind, because their columns differ.
constexpr std::array kEvaluationTables{std::pair(EvaluationKind::text, "evaluations"),
                                       std::pair(EvaluationKind::images, "mask_evaluations")};

std::string get_block_name(int block_index) {
  return fmt::format("block-{:03}", block_index);
}

std::string get_block_file_name(int block_index) {
  return get_block_name(block_index) + ".h5";
}

void reject_newer_format(const Node& file, const fs::path& path) {
  if (const std::int64_t version = file.get_integer("format_version"); version > kFormatVersion) {
    throw InputError("{} has format version {}, and this Espalier reads up to {}. Open it with a newer Espalier",
                     path.string(), version, kFormatVersion);
  }
}

template <typename Reader>
auto read_hdf5_file(const fs::path& path, const Reader& read) {
  if (!fs::is_regular_file(fs::symlink_status(path))) throw InputError("{} is missing, or is a symlink", path.string());
  try {
    return read(Node::open_file(path));
  } catch (const hdf5::Error& error) {
    throw InputError("{} is corrupt: {}", path.string(), error.what());
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{} is corrupt: {}", path.string(), error.what());
  }
}

RunRecord read_attributes(const Node& file, const fs::path& run_directory) {
  reject_newer_format(file, run_directory / kRunFile);
  RunRecord record{
      .id = run_directory.filename(),
      .created_at = file.get_text("created"),
      .state = parse_run_state(file.get_text("state")),
      .failure_reason = file.get_text("failure"),
      .model = {file.get_text("model"), file.get_text("model_revision"), file.get_text("model_hash")},
      .kind = file.get_text("kind") == kSamKind ? ModelKind::sam : ModelKind::language,
      .parameter_count = file.get_integer("parameters"),
      .reference_bytes = file.get_integer("dense_bytes"),
      .packed_bytes = file.get_integer("packed_bytes"),
      .recipe = parse_json(file.get_text("recipe"), "the run's recipe").get<Recipe>(),
      .device = file.get_text("device"),
      .versions = file.get_text("versions"),
      .block_count = static_cast<int>(file.get_integer("block_count")),
      .compress_seconds = file.get_number("compress_seconds"),
      .bimodal_attentions =
          parse_json(file.get_text("bimodal"), "the run's bimodal attribute").get<std::vector<std::string>>(),
  };
  if (file.get_integer("format_version") == 1) {
    migrate_version_1_header(file, record);
  } else {
    record.parent_id = file.get_text("parent_run");
    record.export_bytes = file.get_integer("export_bytes");
    record.device_key = file.get_text("device_key");
  }
  // An archive stores only the base name of a local model, which is resolved next to the project file.
  if (const fs::path model = record.model.name; record.model.name.starts_with("./")) {
    record.model.name = run_directory.parent_path().replace_filename(model.filename());
  }
  return record;
}

void load_saved_blocks(const fs::path& run_directory, RunRecord& record) {
  for (int block_index = 0;
       block_index < record.block_count && fs::exists(run_directory / get_block_file_name(block_index));
       ++block_index) {
    read_hdf5_file(run_directory / get_block_file_name(block_index), [&](const Node& file) {
      for (const nlohmann::json& layer : read_table(file, "layers")) record.layers.push_back(layer.get<LayerRecord>());
      record.compress_seconds = file.get_number("compress_seconds");
    });
  }
}

}  // namespace

fs::path get_runs_directory(const fs::path& project_path) {
  return fs::path(project_path).replace_extension(".runs");
}

fs::path create_internal_directory(const fs::path& project_path, const char* kind, const std::string& name) {
  fs::path directory = get_runs_directory(project_path) / kind / name;
  if (fs::is_symlink(directory.parent_path()) || fs::is_symlink(directory)) {
    throw InputError("{} is or contains a symlink; delete that directory, which has no results",
                     directory.parent_path().string());
  }
  fs::create_directories(directory);
  return directory;
}

void validate_index(const fs::path& project_path) {
  if (MappedFile(project_path).get_text().starts_with("PK\3\4")) {
    throw InputError("{} is a zip archive. Extract it, and open the .h5 file in it", project_path.string());
  }
  try {
    const Node file = Node::open_file(project_path);
    if (!file.has_attribute("format") || file.get_text("format") != kFormatName) {
      throw InputError("{} is not an Espalier project. Choose another file", project_path.string());
    }
    reject_newer_format(file, project_path);
  } catch (const hdf5::Error& error) {
    throw InputError("{} is not an Espalier project, or is corrupt: {}", project_path.string(), error.what());
  }
}

void Index::add_run(const RunRecord& run) {
  run_ids.push_back(run.id);
  if (!run.model.name.empty() && !std::ranges::contains(models, run.model)) models.push_back(run.model);
}

Index read_index(const fs::path& path) {
  return read_hdf5_file(path, [](const Node& file) {
    Index index{.run_ids = file.open_child("runs").list_children()};
    for (const nlohmann::json& model : read_table(file, "models")) {
      index.models.push_back({model.at("name"), model.at("revision"), model.at("hash")});
    }
    return index;
  });
}

void write_index(const fs::path& path, const Index& index, OverwritePolicy overwrite_policy) {
  nlohmann::json models = nlohmann::json::array();
  for (const ModelIdentity& model : index.models) {
    models.push_back({{"name", model.name}, {"revision", model.revision}, {"hash", model.hash}});
  }
  const auto write_contents = [&](const Node& file) {
    file.set_text("format", kFormatName);
    file.set_integer("format_version", kFormatVersion);
    add_table(file, "models", models);
    const Node links = file.add_group("runs");
    const fs::path runs_directory = get_runs_directory(path).filename();
    for (const std::string& id : index.run_ids) links.add_link(id, runs_directory / id / kRunFile);
  };
  Node::write_file(path, write_contents, overwrite_policy);
}

void copy_run_files(const fs::path& source, const fs::path& destination, const RunRecord& run,
                    const std::function<bool(const std::string&)>& is_selected, const Job& job) {
  for (const fs::directory_entry& entry : fs::directory_iterator(source)) {
    const std::string name = entry.path().filename();
    if (!name.ends_with(".h5") || !fs::is_regular_file(entry.symlink_status()) || !is_selected(name)) continue;
    job.throw_if_stopped();
    copy_file_durably(entry.path(), destination / name);
    try {
      Node::open_file(destination / name).verify_datasets(std::make_shared<const MappedFile>(destination / name));
    } catch (const hdf5::Error& error) {
      throw InputError("{} is corrupt: {}", entry.path().string(), error.what());
    }
  }
  for (int block_index = 0; block_index < run.get_finished_block_count(); ++block_index) {
    if (fs::exists(destination / get_block_file_name(block_index))) continue;
    throw InputError("{} is missing, or is a symlink", (source / get_block_file_name(block_index)).string());
  }
}

void write_run(const fs::path& run_directory, const RunRecord& record, const TensorView& calibration_tokens) {
  Node::write_file(run_directory / kRunFile, [&](const Node& file) {
    file.set_integer("format_version", kFormatVersion);
    file.set_text("parent_run", record.parent_id);
    file.set_text("created", record.created_at);
    file.set_text("state", to_string(record.state));
    file.set_text("failure", record.failure_reason);
    file.set_text("model", record.model.name);
    file.set_text("model_revision", record.model.revision);
    file.set_text("model_hash", record.model.hash);
    file.set_text("kind", record.kind == ModelKind::sam ? kSamKind : "language");
    file.set_integer("parameters", record.parameter_count);
    file.set_integer("dense_bytes", record.reference_bytes);
    file.set_integer("packed_bytes", record.packed_bytes);
    file.set_integer("export_bytes", record.export_bytes);
    file.set_text("bimodal", to_json_text(record.bimodal_attentions));
    file.set_text("recipe", to_json_text(record.recipe));
    file.set_text("device", record.device);
    file.set_text("device_key", record.device_key);
    file.set_text("versions", record.versions);
    file.set_integer("block_count", record.block_count);
    file.set_number("compress_seconds", record.compress_seconds);
    file.add_tensor("calibration_tokens", calibration_tokens);
    file.set_integer("is_plan_final", record.plan.is_final ? 1 : 0);
    add_table(file, "plan", to_plan_rows(record.plan));
    if (record.state != RunState::done) return;
    add_table(file, "layers", record.layers);
    for (int block_index = 0; block_index < record.get_finished_block_count(); ++block_index)
      file.add_link(get_block_name(block_index), get_block_file_name(block_index));
  });
}

RunRecord read_run_header(const fs::path& run_directory) {
  return read_hdf5_file(run_directory / kRunFile,
                        [&](const Node& file) { return read_attributes(file, run_directory); });
}

RunRecord read_run(const fs::path& run_directory) {
  std::int64_t version = 0;
  RunRecord record = read_hdf5_file(run_directory / kRunFile, [&](const Node& file) {
    RunRecord stored = read_attributes(file, run_directory);
    read_table(file, "layers").get_to(stored.layers);
    version = file.get_integer("format_version");
    if (version > 1) {
      stored.plan = parse_plan_rows(read_table(file, "plan"));
      stored.plan.is_final = file.get_integer("is_plan_final") != 0;
    }
    return stored;
  });
  if (record.state != RunState::done) load_saved_blocks(run_directory, record);
  if (fs::exists(run_directory / kMetadataFile)) {
    read_hdf5_file(run_directory / kMetadataFile, [&](const Node& file) {
      for (const auto& [kind, table] : kEvaluationTables) {
        record.evaluations.append_range(read_table(file, table).get<std::vector<Evaluation>>());
      }
      read_table(file, "speeds").get_to(record.speed_measurements);
      read_table(file, "damage").get_to(record.ablations);
      const nlohmann::json metadata = read_table(file, "about").at(0);
      metadata.at("name").get_to(record.name);
      metadata.at("notes").get_to(record.notes);
      metadata.at("has_weights").get_to(record.has_weights);
    });
  }
  if (version == 1) migrate_version_1_run(record);
  return record;
}

TensorView read_calibration_tokens(const fs::path& run_directory) {
  return read_hdf5_file(run_directory / kRunFile,
                        [](const Node& file) { return file.read_tensor("calibration_tokens"); });
}

void write_block(const fs::path& run_directory, const std::vector<StoredLayer>& layers, double seconds) {
  Node::write_file(run_directory / get_block_file_name(layers.front().record.block_index), [&](const Node& file) {
    nlohmann::json table;
    for (const StoredLayer& layer : layers) {
      table.push_back(layer.record);
      const Node group = file.add_group(layer.record.name);
      for (const auto& [name, tensor] : layer.tensors) group.add_tensor(name, tensor);
    }
    add_table(file, "layers", table);
    file.set_number("compress_seconds", seconds);
  });
}

NamedTensors read_layer(const fs::path& run_directory, const LayerRecord& layer,
                        const std::vector<std::string>& names) {
  return read_hdf5_file(run_directory / get_block_file_name(layer.block_index), [&](const Node& file) {
    const Node group = file.open_child(layer.name);
    NamedTensors tensors;
    for (const std::string& name : names.empty() ? group.list_children() : names) {
      if (group.has_child(name)) tensors[name] = group.read_tensor(name);
    }
    return tensors;
  });
}

MappedTensors map_layer(const fs::path& run_directory, const LayerRecord& layer) {
  const fs::path path = run_directory / get_block_file_name(layer.block_index);
  return read_hdf5_file(path, [&](const Node& file) {
    const auto mapping = std::make_shared<const MappedFile>(path);
    MappedTensors mapped{.release_pages = [mapping] { mapping->release_pages(mapping->get_bytes()); }};
    const Node group = file.open_child(layer.name);
    for (const std::string& name : group.list_children()) mapped.tensors[name] = group.read_tensor(name, mapping);
    return mapped;
  });
}

void drop_weights(const fs::path& run_directory, int block_index) {
  std::vector<StoredLayer> layers;
  const double seconds = read_hdf5_file(run_directory / get_block_file_name(block_index), [&](const Node& file) {
    for (const LayerRecord& record : read_table(file, "layers").get<std::vector<LayerRecord>>()) {
      layers.push_back({record, map_layer(run_directory, record).tensors});
      for (const char* name : {stored::kValues, stored::kCodes, stored::kOriginal}) layers.back().tensors.erase(name);
    }
    return file.get_number("compress_seconds");
  });
  if (!layers.empty()) write_block(run_directory, layers, seconds);
}

void drop_embeddings(const fs::path& run_directory) {
  for (const char* name : {kEmbeddingLabel, kLmHeadLabel}) fs::remove(run_directory / fmt::format("{}.h5", name));
}

void write_artifact(const fs::path& run_directory, const std::string& name, const RunArtifact& artifact) {
  Node::write_file(run_directory / (name + ".h5"), [&](const Node& file) {
    const Node tables = file.add_group("tables");
    for (const auto& [key, rows] : artifact.tables) add_table(tables, key, rows);
    const Node tensors = file.add_group("tensors");
    for (const auto& [key, tensor] : artifact.tensors) tensors.add_tensor(key, tensor);
  });
}

RunArtifact read_artifact(const fs::path& run_directory, const std::string& name) {
  const fs::path path = run_directory / (name + ".h5");
  if (!fs::exists(path)) return {};
  return read_hdf5_file(path, [](const Node& file) {
    RunArtifact artifact;
    const Node tables = file.open_child("tables");
    for (const std::string& key : tables.list_children()) artifact.tables[key] = read_table(tables, key);
    const Node tensors = file.open_child("tensors");
    for (const std::string& key : tensors.list_children()) artifact.tensors[key] = tensors.read_tensor(key);
    return artifact;
  });
}

void write_metadata(const fs::path& run_directory, const RunRecord& record) {
  Node::write_file(run_directory / kMetadataFile, [&](const Node& file) {
    for (const auto& [kind, table] : kEvaluationTables) {
      nlohmann::json rows = nlohmann::json::array();
      for (const Evaluation& evaluation : record.evaluations) {
        if (evaluation.kind == kind) rows.push_back(evaluation);
      }
      add_table(file, table, rows);
    }
    add_table(file, "speeds", record.speed_measurements);
    add_table(file, "damage", record.ablations);
    // A table, because an attribute holds at most 64 KiB.
    const nlohmann::json metadata{{"name", record.name}, {"notes", record.notes}, {"has_weights", record.has_weights}};
    add_table(file, "about", nlohmann::json::array({metadata}));
  });
}

}  // namespace espalier::project_files
