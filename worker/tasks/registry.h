#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "loader/dataset.h"
#include "worker/graph/graph.h"

namespace lockstep {

class Device;
class Task;
class TaskConfig;
struct Context;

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

// Everything that the configuration can name. A program extends a copy of built_ins().
struct Registry {
  struct ModelEntry {
    std::string name;
    std::string summary;
    std::function<Model(const ModelRequest&)> make;
    std::string task;  // the only one that it suits; empty if it maps any one input to one output
  };
  struct TaskEntry {
    std::string name;
    std::string summary;
    // Must issue no collective, so that a rank whose data is bad can say so in good order.
    std::function<std::unique_ptr<Task>(const Context&)> make;
  };

  struct DatasetEntry {
    std::string name;
    std::string summary;
    // A sample's fields are the model's inputs, and then its target.
    std::function<std::unique_ptr<Dataset>(const TaskConfig&, Split)> open;
  };

  std::vector<DatasetEntry> datasets;  // besides the published sets
  std::vector<ModelEntry> models;
  std::vector<TaskEntry> tasks;
  std::function<std::unique_ptr<Device>()> open_cpu;

  // The one that the configuration names. Throws bad input unless its entry has this `task`.
  Model make_model(const ModelRequest& request, std::string_view task) const;
};

Registry built_ins();

}  // namespace lockstep
