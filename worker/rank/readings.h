#pragma once

#include <string>
#include <vector>

#include "proto/control.pb.h"
#include "worker/rank/activity.h"

// A rank's activity, in the forms in which people and programs ask for it.
namespace lockstep {

RankStatus status_of(Activity& activity, int rank);

std::string prometheus_text(const RankStatus& status);

// For --metrics_debug: counters, and percentiles of each phase over the latest steps.
std::vector<std::string> debug_report(Activity& activity);

}  // namespace lockstep
