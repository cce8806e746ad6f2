#pragma once

#include "base/files.h"
#include "launcher/report/chart.h"
#include "proto/config.pb.h"
#include "proto/control.pb.h"

namespace lockstep {

// What a run folder says of its run, finished or not.
struct RunRecord {
  using Curves = std::map<std::string, std::vector<Curve>>;  // by metric, and then by member

  std::string params;  // as stored
  Config config;
  Curves training;
  Curves evaluation;
  std::vector<Start> starts;
  std::vector<std::string> class_names;

  // Passes over lines and files that a kill has torn. Throws bad input unless it is a run folder.
  explicit RunRecord(const fs::path& folder);
};

}  // namespace lockstep
