#pragma once

#include <map>
#include <string>

#include "base/files.h"

namespace lockstep {

// Keeps other jobs out of a run folder between two starts, since a trainer's lock ends with the trainer.
class Ownership {
 public:
  // Puts the token into this process's environment, unless lockstep.fit has put its own there.
  Ownership();
  Ownership(const Ownership&) = delete;
  Ownership& operator=(const Ownership&) = delete;
  ~Ownership();

  // Takes ownership of a folder that the job's rank 0 has locked, unless this host can't write to it.
  void take(const fs::path& folder);
  // Returns whether a rank still holds its own lock on any of the owned folders.
  bool is_in_use() const;

 private:
  std::string token_;
  std::map<fs::path, Descriptor> locks_;  // A folder's descriptor is empty if lockstep.fit is the owner.
};

}  // namespace lockstep
