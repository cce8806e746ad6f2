#pragma once

#include "worker/train/saver.h"

namespace lockstep {

fs::path best_info_file(const Config& config, int member);
// Returns the step that the text of an info.json names, unless the text is damaged.
std::optional<std::int64_t> step_in(const std::string& info);

// Writes export/best for each member whose evaluation beats the one that the folder's info.json tells of.
// That file serves a restart and a separate evaluation job alike, and `state` gets a copy. Collective.
void export_if_best(const Context& context, Saver& saver, RunState& state, const Evaluations& results);

// Renames an export or a folder of exports, if it exists, so that a later start can't overwrite it.
void set_aside(const fs::path& exports);

}  // namespace lockstep
