#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "core/common/corpus.h"
#include "core/common/job.h"
#include "core/config/model_source.h"

// These functions block. A download needs a QCoreApplication, and spins an event loop on the calling thread, so that
// thread must not receive its next job as a Qt event.
namespace espalier {

/// Receives the directory with a model's config and tokenizer. Throws to reject the model.
using ModelValidator = std::function<void(const std::filesystem::path& directory)>;

/// Resolves a directory, checkpoint file or Hugging Face id, and downloads uncached files. For an id, `revision`
/// selects the commit; empty means main. `validate_model` is called only before weights are downloaded.
ModelSource locate_model(const std::string& name, const std::string& revision, const Job& job,
                         const ModelValidator& validate_model = {});

/// Returns "ID@REVISION", which `locate_model` accepts as `name`, or `model` unchanged if `revision` is empty. Throws
/// InputError for a revision of a local path.
std::string pin_revision(const std::string& model, const std::string& revision);

/// Like `locate_model`, but throws InputError instead of downloading.
ModelSource locate_model_offline(const std::string& name, const std::string& revision);

enum class CorpusPurpose { calibration, evaluation };

/// Reads a file or directory, or downloads the split of "wikitext2" or "c4" that the papers use for `purpose`.
/// `column` is the table column or JSON key of the content. If empty, it is detected from known names.
Corpus load_corpus(const std::string& source, CorpusPurpose purpose, const Job& job, const std::string& column = {});

/// Returns the bundled sample text, which is model-written.
Corpus load_sample_corpus();

}  // namespace espalier
