#include "launcher/ownership.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/network.h"
#include "base/text.h"
#include "base/time.h"
#include "job/handle.h"
#include "job/run_folder.h"

namespace lockstep {

Ownership::Ownership()
    : token_(environment_value(kOwnerVariable)
                 .value_or(fmt::format("{}-{}-{}", host_name(), ::getpid(), unix_time()))) {
  ::setenv(kOwnerVariable, token_.c_str(), 1);
}

// A lock file is deleted while it is still locked, so that the next owner never locks a doomed file.
Ownership::~Ownership() {
  for (const auto& [folder, lock] : locks_) {
    const fs::path file = RunFolder{folder}.owner_lock();
    if (lock && try_read_file(file) == token_) ::unlink(file.c_str());
  }
}

void Ownership::take(const fs::path& folder) {
  const RunFolder run{folder};
  if (::access(run.lock().c_str(), W_OK) != 0 || !can_write_in(folder)) return;
  Descriptor& lock = locks_[folder];
  if (is_locked(run.owner_lock())) return;
  try {
    lock = try_lock(run.owner_lock());
    if (!lock) return;
    fs::resize_file(run.owner_lock(), 0);
    OutputFile::append_to(run.owner_lock()).write(token_);
  } catch (const std::runtime_error&) {
    lock = Descriptor();  // The trainer reports a full disk, and its restart must not be locked out.
  }
}

bool Ownership::is_in_use() const {
  return std::ranges::any_of(locks_,
                             [](const auto& entry) { return is_locked(RunFolder{entry.first}.lock()); });
}

}  // namespace lockstep
