#pragma once

#include <c10/util/Exception.h>

#include <set>
#include <string>

namespace lockstep {

// While this object lives, LibTorch's warnings on this thread go to the log, each text once, as in Python. By
// default, LibTorch repeats a warning at every call.
class TorchWarnings : c10::WarningHandler {
 private:
  void process(const c10::Warning& warning) override;

  std::set<std::string> logged_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace lockstep
