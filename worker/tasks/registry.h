#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "loader/dataset.h"
#include "worker/models/request.h"
#include "worker/optim/rules.h"
#include "worker/optim/schedule.h"

namespace lockstep {

class Device;
class Mode;
class Task;
struct Context;
struct Job;

// Everything that the configuration can name. A program extends a copy of built_ins().
struct Registry {
  struct ModelEntry {
    std::string name;
    std::string summary;
    std::function<Model(const ModelRequest&)> make;
    std::string task;  // the one task that can train it; empty for a model of one input and one output
    // With kImages, arrays of images reach it as [channels, height, width]. With kUnstated it is taken to
    // read the image settings itself.
    enum class Takes : std::uint8_t { kUnstated, kImages, kFeatures } takes = Takes::kUnstated;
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

  struct ModeEntry : Choice {
    enum class Evaluates : std::uint8_t { kNever, kAtIntervals, kAtTheEnd };

    std::function<std::unique_ptr<Mode>(const Configuration&, const Job&)> make;
    Evaluates evaluates = Evaluates::kAtIntervals;
    bool reads_training_data = true;
    bool predicts = false;  // so the data needs no labels

    bool reads_evaluation_data() const { return evaluates != Evaluates::kNever; }
  };

  // Programs initialise entries by position, so a new member comes last.
  std::vector<DatasetEntry> datasets;  // besides the published sets
  std::vector<ModelEntry> models;
  std::vector<TaskEntry> tasks;
  std::function<std::unique_ptr<Device>()> open_cpu;
  std::vector<OptimizerEntry> optimizers;
  std::vector<ScheduleEntry> schedules;
  std::vector<ModeEntry> modes;

  // The optimizers, schedules and modes, for the configuration to be checked against.
  Choices choices() const;
  // Builds the model that --model names. Throws bad input unless its entry's `task` is this one.
  Model make_model(const ModelRequest& request, std::string_view task) const;
};

}  // namespace lockstep
