#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "worker/graph/graph.h"

namespace lockstep {

class TaskConfig;

// A ModelRequest tells a model what its task needs from it.
struct ModelRequest {
  const TaskConfig& config;
  Shape input;  // shape of one sample; [channels, height, width] for an image
  std::int64_t outputs = 0;

  struct Table {
    std::string name;
    std::int64_t size;
  };
  std::vector<Table> embeddings;  // Each column of the input has one table of ids.
  std::vector<Table> heads;       // A model with heads ignores `outputs`.
  std::string_view part;          // `part` selects one of a task's several models.

  // Throws bad input unless the input is an image.
  std::int64_t image_channels() const;
};

}  // namespace lockstep
