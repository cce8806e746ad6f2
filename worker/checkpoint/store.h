#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/checksum.h"
#include "base/input_file.h"
#include "job/manifest.h"
#include "job/run_folder.h"

namespace lockstep {

using ByteSink = std::function<void(std::string_view)>;

// A checkpoint that has been read and has passed its checksums.
struct Checkpoint {
  fs::path folder;
  Manifest manifest;
  std::map<std::string, SharedBytes, std::less<>> files;  // with the manifest's frozen one
};

// The checkpoints/ of a run folder. A checkpoint is written under a hidden name and renamed when it is
// whole and on disk, and is renamed away before it is deleted, so a step-* folder is never half there.
class CheckpointStore {
 public:
  struct File {
    std::string name;
    std::function<void(const ByteSink&)> produce;
  };

  // The files of the next checkpoint, while they are written. Unless it is committed, they go with it.
  class Draft {
   public:
    // A survivor gives its rank, since a frozen rank 0 may have a draft of its own.
    explicit Draft(const CheckpointStore& store, std::optional<int> survivor = {});
    Draft(const Draft&) = delete;
    Draft& operator=(const Draft&) = delete;
    ~Draft();

    void append(const std::string& name, std::string_view bytes);
    // Lists them in `manifest`, once they are on disk. Returns their folder.
    const fs::path& finish(Manifest& manifest);

   private:
    struct Written {
      Checksum checksum;
      std::int64_t bytes = 0;
    };

    void sync();

    fs::path folder_;
    std::map<std::string, Written> files_;
    std::map<std::string, OutputFile> open_;
  };

  explicit CheckpointStore(const fs::path& run_folder) : folder_(RunFolder{run_folder}.checkpoints()) {}

  // The newest good one, with a warning for each damaged one after it. Empty only when there are none at
  // all: damaged ones alone are bad input, as is a newer format.
  std::optional<Checkpoint> newest() const;

  // Into memory, so its run may go on. Throws bad input that says what is wrong with it.
  Checkpoint read(std::int64_t step) const;
  // Whether the newest is the last that its run will write.
  bool run_has_ended() const;

  // The rest is for the holder of the run folder's lock.

  // Removes what interrupted writes left, and renames checkpoints after `step` to *.damaged.
  void tidy(std::int64_t step) const;
  // Takes back that the run ended at `step`.
  void reopen(std::int64_t step) const;
  // Then deletes all but the newest `keep`, unless that is 0, and any member's kept_step. For a step that is
  // already there the tensors can't have changed, so only the state in its manifest is replaced.
  void commit(Manifest manifest, Draft& draft, std::int64_t keep) const;
  void commit(Manifest manifest, const std::vector<File>& files, std::int64_t keep) const;

 private:
  void prune(std::int64_t keep, const RunState& state) const;

  fs::path folder_;
};

}  // namespace lockstep
