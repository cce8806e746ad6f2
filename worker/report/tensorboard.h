#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "worker/core/metrics.h"

namespace lockstep {

using Scalar = std::pair<std::string, double>;
constexpr std::string_view kEvaluationTagSuffix = "/test";

// Writes one TensorBoard event file.
class TensorBoardWriter {
 public:
  // With `cut`, the new file takes over the events up to the cut from the older files, and replaces them.
  TensorBoardWriter(const fs::path& folder, const std::optional<LogCut>& cut);

  void write(std::int64_t step, const std::vector<Scalar>& scalars);
  void write(std::int64_t step, const std::string& tag, ImageShape shape, const std::string& png);

 private:
  OutputFile file_;
};

}  // namespace lockstep
