#pragma once

#include <map>

#include "loader/formats/formats.h"
#include "loader/text/vocabulary.h"
#include "worker/tasks/context.h"

// From the configuration to the data that it names.
namespace lockstep {

using Datasets = std::map<Split, std::shared_ptr<const Dataset>>;

// The splits that the mode uses. `open` gives the samples stored as `source`, prepared for `use`; the two
// differ when part of the training data is held out.
Datasets open_splits(const Config& config,
                     const std::function<std::shared_ptr<const Dataset>(Split source, Split use)>& open);

fs::path data_path(const TaskConfig& task);
// How many samples of fake data.
std::int64_t generated_count(const TaskConfig& task, Split split);

using OpenSource = std::function<StoredData(const Context&, Split, TargetUse)>;

// Images or arrays: generated, downloaded, or in datadir.
StoredData open_source(const Context& context, Split split, TargetUse use);
// The same, or images without labels.
StoredData open_pictures(const Context& context, Split split, TargetUse use);
StoredData open_clips(const Context& context, Split split, TargetUse use);

// The one that was exported as `name` with the weights that will be loaded, whose rows are in its order: the
// run's own, or init_checkpoint's. For the words themselves, vocab_file comes first.
std::optional<Vocabulary> given_vocabulary(const Config& config, const std::string& name);
constexpr const char* kWordsFile = "vocab.txt";

}  // namespace lockstep
