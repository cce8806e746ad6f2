#pragma once

#include "worker/train/saver.h"

namespace lockstep {

fs::path best_info_file(const Config& config, int member);
// The step that the text of such a file names, unless it is damaged.
std::optional<std::int64_t> step_in(const std::string& info);

// Writes export/best for each member whose evaluation beats the one that the folder's info.json tells of.
// That file serves a restart and a separate evaluation job alike, and `state` gets a copy. Collective.
void export_if_best(const Context& context, Saver& saver, RunState& state, const Evaluations& results);

// Renames an export or a folder of them, if there is one, so that a start which did not make it can't
// overwrite it.
void set_aside(const fs::path& exports);

}  // namespace lockstep
