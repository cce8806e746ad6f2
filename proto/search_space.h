#pragma once

#include <filesystem>

#include "base/random.h"
#include "proto/layers.h"

namespace lockstep {

// A SearchSpace holds the settings that a search varies. Each is a list of choices, or a range:
//
//   batch_size: [64, 128]
//   lr: {low: 1e-4, high: 1, log: true}
class SearchSpace {
 public:
  // Throws bad input, with file and line, for anything that a trial could not run with.
  explicit SearchSpace(const std::filesystem::path& file, const Choices& choices = {});

  // Draws a value for every setting of the space, in the order of their names.
  Assignments draw(Random random) const;

 private:
  struct Range {
    double low = 0;
    double high = 0;
    bool logarithmic = false;
    bool whole = false;
  };
  struct Dimension {
    const Setting* setting;
    std::string origin;
    std::vector<std::vector<std::string>> choices;  // empty for a range
    Range range;
  };
  friend struct SpaceReader;

  std::map<std::string, Dimension> dimensions_;
};

}  // namespace lockstep
