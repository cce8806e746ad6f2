#pragma once

#include "loader/formats/formats.h"
#include "worker/data/splits.h"
#include "worker/data/vocabulary_files.h"
#include "worker/tasks/context.h"

// These functions open the data that the configuration names, for a task.
namespace lockstep {

// Opens the splits that the mode uses, and logs their sizes and origins.
Datasets open_splits(const Context& context, const OpenSplit& open);

fs::path data_path(const TaskConfig& task);
// Returns how many samples generated data has.
std::int64_t generated_count(const TaskConfig& task, Split split);

using OpenSource = std::function<StoredData(const Context&, Split, TargetUse)>;

// Returns images or arrays that are generated, downloaded, or read from datadir.
StoredData open_source(const Context& context, Split split, TargetUse use);
// Works like open_source(), and also takes images without labels.
StoredData open_pictures(const Context& context, Split split, TargetUse use);
StoredData open_clips(const Context& context, Split split, TargetUse use);

// Returns the vocabulary `name` of the weights that the run will load, if any; see find_vocabulary().
std::optional<Vocabulary> given_vocabulary(const Context& context, const std::string& name);

}  // namespace lockstep
