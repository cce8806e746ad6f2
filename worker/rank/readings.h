#pragma once

#include <string>
#include <vector>

#include "proto/control.pb.h"
#include "worker/rank/activity.h"

// These functions present a rank's activity to users and to monitoring tools.
namespace lockstep {

RankStatus status_of(Activity& activity, int rank);

std::string prometheus_text(const RankStatus& status);

// Returns the report of --metrics_debug: counters, and percentiles of each phase over the latest steps.
std::vector<std::string> debug_report(Activity& activity);

}  // namespace lockstep
