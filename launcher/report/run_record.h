#pragma once

#include "base/files.h"
#include "launcher/report/chart.h"
#include "proto/config.pb.h"
#include "proto/control.pb.h"

namespace lockstep {

// Holds what a run folder records about its run, finished or not.
struct RunRecord {
  using Curves = std::map<std::string, std::vector<Curve>>;  // indexed by metric, then by member

  std::string params;  // This is the text of params.yaml.
  Config config;
  Curves training;
  Curves evaluation;
  std::vector<Start> starts;
  std::vector<std::string> class_names;

  // Skips lines and files that a kill has torn. Throws bad input unless `folder` is a run folder.
  explicit RunRecord(const fs::path& folder);
};

}  // namespace lockstep
