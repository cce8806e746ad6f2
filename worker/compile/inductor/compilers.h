#pragma once

#include "base/files.h"
#include "worker/compile/inductor/request.h"
#include "worker/compile/inductor/settings.h"

namespace lockstep::inductor {

struct CompilerTask {
  std::string name;  // The name appears in the log.
  nlohmann::json request;
  Shape hints;  // typical values of the sizes that vary
  fs::path folder;

  bool is_done() const;
};

// Returns when all jobs are done. The Python processes of all ranks share the jobs out through file locks.
// Throws bad input, with the remedy, if a tool is missing.
void run_compilers(const std::vector<CompilerTask>& jobs, const Settings& settings, at::Device device);

}  // namespace lockstep::inductor
