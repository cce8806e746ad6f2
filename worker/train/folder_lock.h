#pragma once

#include "base/files.h"
#include "job/run_folder.h"

namespace lockstep {

// Locks the folder, and makes it if need be. `is_part` marks a run within a larger job. It is not collective.
Descriptor lock_run_folder(const fs::path& folder, bool is_part = false);

// A lock is on a file, and so does not outlive the folder being deleted, nor work on every file system. The
// trainer therefore writes a token of its own into that file, and looks for it before it writes results.
class FolderClaim {
 public:
  // The caller must hold the lock.
  explicit FolderClaim(const RunFolder& folder);

  // Copies the claim of another rank, given that claim's token().
  FolderClaim(RunFolder folder, std::string token) : folder_(std::move(folder)), token_(std::move(token)) {}

  const std::string& token() const { return token_; }
  bool holds() const;
  // Throws bad input, which is not restarted, if the folder is gone or another trainer's.
  void check() const;

 private:
  RunFolder folder_;
  std::string token_;
};

}  // namespace lockstep
