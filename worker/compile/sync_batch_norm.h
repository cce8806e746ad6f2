#pragma once

#include "worker/compile/passes.h"

namespace lockstep {

constexpr std::string_view kSyncBatchNorm = "lockstep::sync_batch_norm";

// Makes every BatchNorm that uses batch statistics take them over all ranks.
Graph with_sync_batch_norm(Graph graph);

// Returns the operator, which issues one collective in forward and one in backward, even for an empty batch.
Operator sync_batch_norm(SumOverRanks sum);

}  // namespace lockstep
