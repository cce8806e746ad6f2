#pragma once

#include <span>

#include "base/files.h"
#include "job/manifest.h"
#include "proto/layers.h"

namespace lockstep {

// A Trial is one point of the search space, and how far it has come.
struct Trial {
  std::int64_t id = 0;
  Assignments settings;

  // The trial last trained in this folder, as this member.
  fs::path folder;
  int member = 0;
  int members = 0;
  std::int64_t epochs = 0;
  RunState::Member result;
  bool beats(const Trial& other) const;
  // Returns a key that is equal for trials that can be members of one array.
  std::string group() const;
};

// Returns `base` with the trials' settings. Per-member ones become lists, and the first trial gives the rest.
Configuration configure(Configuration base, std::span<const Trial> trials);

// Gives `folder` a checkpoint whose members are those that the trials have reached, unless it has one.
void gather_checkpoint(const fs::path& folder, std::span<const Trial> trials);

// Returns the text of history.csv, from each trial as it was after each of its rounds.
std::string history_table(std::span<const Trial> history);

}  // namespace lockstep
