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
  std::map<std::string, SharedBytes, std::less<>> files;  // The manifest's frozen file is included.
};

// Manages a run folder's checkpoints/. A checkpoint is written under a hidden name, renamed once it is whole
// and on disk, and renamed away before it is deleted, so a step-* folder is never incomplete.
class CheckpointStore {
 public:
  struct File {
    std::string name;
    std::function<void(const ByteSink&)> produce;
  };

  // Holds the next checkpoint's files while they are written. The destructor deletes them unless committed.
  class Draft {
   public:
    // A survivor passes its rank to get a separate folder, since a frozen rank 0 may have a draft too.
    explicit Draft(const CheckpointStore& store, std::optional<int> survivor = {});
    Draft(const Draft&) = delete;
    Draft& operator=(const Draft&) = delete;
    ~Draft();

    void append(const std::string& name, std::string_view bytes);
    // Syncs the files, lists them in `manifest`, and returns their folder.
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

  // Returns the newest good checkpoint, with a warning for each damaged one after it, or nothing if there are
  // none at all. Throws bad input if all are damaged, or if the format is too new.
  std::optional<Checkpoint> newest() const;

  // Copies a checkpoint into memory, so its run may delete it. Throws bad input that says what is wrong.
  Checkpoint read(std::int64_t step) const;
  // Returns whether the newest checkpoint is the last that its run will write.
  bool run_has_ended() const;

  // Only the holder of the run folder's lock may call the remaining methods.

  // Removes what interrupted writes left, and renames checkpoints after `step` to *.damaged.
  void tidy(std::int64_t step) const;
  // Clears the mark which says that the run finished at `step`.
  void reopen(std::int64_t step) const;
  // Commits a checkpoint, then prunes all but the newest `keep` (0 keeps all) and the members' kept_steps. If
  // the step is already saved, its tensors can't have changed, so only its manifest is updated.
  void commit(Manifest manifest, Draft& draft, std::int64_t keep) const;
  void commit(Manifest manifest, const std::vector<File>& files, std::int64_t keep) const;

 private:
  void prune(std::int64_t keep, const RunState& state) const;

  fs::path folder_;
};

}  // namespace lockstep
