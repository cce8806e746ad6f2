#pragma once

#include "worker/train/monitored_metric.h"

namespace lockstep {

using Criterion = MonitoredMetric;

}  // namespace lockstep
