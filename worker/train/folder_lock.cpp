#include "worker/train/folder_lock.h"

#include <unistd.h>

#include <thread>

#include "base/error.h"
#include "base/network.h"
#include "base/text.h"
#include "base/time.h"
#include "job/events.h"
#include "job/handle.h"
#include "job/run_folder.h"

namespace lockstep {
namespace {

// A trainer that was just killed may take a moment to let go of the run folder.
constexpr Seconds kLockPatience{3};

// After a restart that moved rank 0, an empty run folder is not a new run but the wrong disk.
void refuse_to_start_afresh(const fs::path& folder) {
  const auto earlier = environment_value(kEarlierFirstHostVariable);
  if (!earlier || fs::exists(RunFolder{folder}.params())) return;
  throw bad_input(
      "rank 0 has moved from {} to {}, where {} is empty; going on without its host needs a shared run "
      "folder",
      *earlier, host_name(), folder.string());
}

// A folder's owner tells its trainers the token that it has written into its lock.
bool has_another_owner(const fs::path& folder) {
  const fs::path file = RunFolder{folder}.owner_lock();
  return try_read_file(file) != environment_value(kOwnerVariable) && is_locked(file);
}

}  // namespace

Descriptor lock_run_folder(const fs::path& folder, bool is_part) {
  if (fs::exists(folder) && !fs::is_directory(folder))
    throw bad_input("--model_dir: {} is a file", folder.string());
  if (!is_part) refuse_to_start_afresh(folder);
  make_folder(folder);
  for (const auto began = Clock::now();;) {
    Descriptor lock = has_another_owner(folder) ? Descriptor() : try_lock(RunFolder{folder}.lock());
    if (lock && !is_part) tell_launcher(LauncherEvent::FOLDER_LOCKED, 0, fs::absolute(folder).string());
    if (lock) return lock;
    if (since(began) > kLockPatience) {
      // A file server keeps a lost host's lock for a while, so there another restart may succeed.
      throw Error(environment_value(kEarlierFirstHostVariable) ? ExitCode::kRankLost : ExitCode::kBadInput,
                  fmt::format("another trainer is using {}; stop it, or choose another --model_dir",
                              folder.string()));
    }
    std::this_thread::sleep_for(kLockPatience / 100);
  }
}

FolderClaim::FolderClaim(const RunFolder& folder)
    : folder_(folder), token_(fmt::format("{} {} {}\n", host_name(), ::getpid(), unix_time())) {
  // The token is written in place, since a new file would not be the one that is locked.
  fs::resize_file(folder.lock(), 0);
  OutputFile::append_to(folder.lock()).write(token_);
}

bool FolderClaim::holds() const { return fs::exists(folder_.lock()) && read_file(folder_.lock()) == token_; }

void FolderClaim::check() const {
  if (holds()) return;
  throw bad_input(
      "{} has been deleted, moved, or taken by another trainer; this one ends, and writes nothing more to it",
      folder_.root.string());
}

}  // namespace lockstep
