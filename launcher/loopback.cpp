#include "launcher/loopback.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

// The library is part of trainrun, so that no installation can lack it.
asm(".pushsection .rodata\n"
    "lockstep_loopback_begin: .incbin \"" LOCKSTEP_LOOPBACK_LIBRARY
    "\"\n"
    "lockstep_loopback_end:\n"
    ".popsection");
extern "C" const char lockstep_loopback_begin, lockstep_loopback_end;

namespace lockstep {

std::string_view loopback_library() { return {&lockstep_loopback_begin, &lockstep_loopback_end}; }

Command with_preloaded(Command mpirun, const std::string& library) {
  const std::string inherited = environment_value("LD_PRELOAD").value_or("");
  const auto sends_it = [](const std::string& flag, const std::string& word) {
    return flag.ends_with("-x") && (word + "=").starts_with("LD_PRELOAD=");
  };
  if (const auto flag = std::ranges::adjacent_find(mpirun, sends_it); flag == mpirun.end()) {
    mpirun.insert(mpirun.begin() + 1, {"-x", "LD_PRELOAD=" + inherited});
  } else if (flag[1] == "LD_PRELOAD") {
    flag[1] += "=" + inherited;
  }
  mpirun.insert(mpirun.begin(), {"env", fmt::format("LD_PRELOAD={} {}", inherited, library)});
  return mpirun;
}

}  // namespace lockstep
