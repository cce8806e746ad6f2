#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "worker/graph/graph.h"

namespace lockstep {

class TaskConfig;

// What a model is told about its place in a task.
struct ModelRequest {
  const TaskConfig& config;
  Shape input;  // of one sample; [channels, height, width] for an image
  std::int64_t outputs = 0;

  struct Table {
    std::string name;
    std::int64_t size;
  };
  std::vector<Table> embeddings;  // the ids in each column of the input
  std::vector<Table> heads;       // instead of `outputs`
  std::string_view part;          // which of a task's several models

  // Throws bad input unless the input is an image.
  std::int64_t image_channels() const;
};

}  // namespace lockstep
