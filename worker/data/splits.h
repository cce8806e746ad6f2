#pragma once

#include <functional>
#include <map>
#include <memory>

#include "loader/dataset.h"

namespace lockstep {

using Datasets = std::map<Split, std::shared_ptr<const Dataset>>;

// An OpenSplit returns the samples that are stored as `source`, prepared for `use`. The two differ when
// evaluation runs on a held-out part of the training data.
using OpenSplit = std::function<std::shared_ptr<const Dataset>(Split source, Split use)>;

struct SplitSettings {
  bool train;
  bool eval;
  double held_out;  // Evaluation takes this share of the training data, or with 0 the stored split.
  std::int64_t seed;
};

Datasets open_splits(const SplitSettings& settings, const OpenSplit& open);

}  // namespace lockstep
