#pragma once

#include "loader/formats/formats.h"
#include "worker/data/splits.h"
#include "worker/data/vocabulary_files.h"
#include "worker/tasks/context.h"

// The data that the configuration names, for a task to open.
namespace lockstep {

// The splits that the mode uses. It logs their sizes, and where the findings say that they come from.
Datasets open_splits(const Context& context, const OpenSplit& open);

fs::path data_path(const TaskConfig& task);
// How many samples fake data has.
std::int64_t generated_count(const TaskConfig& task, Split split);

using OpenSource = std::function<StoredData(const Context&, Split, TargetUse)>;

// Images or arrays: generated, downloaded, or in datadir.
StoredData open_source(const Context& context, Split split, TargetUse use);
// The same, or images without labels.
StoredData open_pictures(const Context& context, Split split, TargetUse use);
StoredData open_clips(const Context& context, Split split, TargetUse use);

// The vocabulary `name` of the weights that the run will load, if they have one; see find_vocabulary().
std::optional<Vocabulary> given_vocabulary(const Context& context, const std::string& name);

}  // namespace lockstep
