#pragma once

#include <map>
#include <string>

#include "base/files.h"

namespace lockstep {

// A trainer's lock on its run folder ends with it. This keeps other jobs out between two starts.
class Ownership {
 public:
  // Puts the token into this process's environment, unless lockstep.fit has put its own there.
  Ownership();
  Ownership(const Ownership&) = delete;
  Ownership& operator=(const Ownership&) = delete;
  ~Ownership();

  // Takes a folder that the job's rank 0 has locked, unless this host does not have it.
  void take(const fs::path& folder);
  // Whether a rank still has its own lock on any of them.
  bool is_in_use() const;

 private:
  std::string token_;
  std::map<fs::path, Descriptor> locks_;  // by folder; empty where fit is the owner
};

}  // namespace lockstep
