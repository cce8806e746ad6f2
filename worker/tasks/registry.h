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

// A registry has everything that the configuration can name. A program extends a copy of built_ins().
//
// Models and tasks list the `settings` that they read, separated by spaces. A setting that any model lists is
// refused with the models that don't, and likewise for tasks.
struct Registry {
  struct ModelEntry {
    std::string name;
    std::string summary;
    std::function<Model(const ModelRequest&)> make;
    std::string task;  // Only this task can train the model. It is empty for one input and output.
    // With kImages, arrays of images reach the model as [channels, height, width].
    enum class Takes : std::uint8_t { kFeatures, kImages } takes = Takes::kFeatures;
    std::string settings;
  };
  struct TaskEntry {
    std::string name;
    std::string summary;
    // `make` must issue no collective, so that a rank whose data is bad can say so in good order.
    std::function<std::unique_ptr<Task>(const Context&)> make;
    std::string settings;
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
    bool predicts = false;  // A mode that predicts needs no labels.

    bool reads_evaluation_data() const { return evaluates != Evaluates::kNever; }
  };

  std::vector<DatasetEntry> datasets;  // These data sets are offered besides the published ones.
  std::vector<ModelEntry> models;
  std::vector<TaskEntry> tasks;
  std::function<std::unique_ptr<Device>()> open_cpu;
  std::vector<OptimizerEntry> optimizers;
  std::vector<ScheduleEntry> schedules;
  std::vector<ModeEntry> modes;
  // Only the extension module has this. With --engine eager, its PythonTask takes the place of a task and a
  // model.
  std::function<std::unique_ptr<Task>(const Context&)> make_python_task;

  // Returns the entries as the configuration is checked against them.
  Choices choices() const;
  // Builds the model that --model names. Throws bad input unless its entry's `task` is this one.
  Model make_model(const ModelRequest& request, std::string_view task) const;
};

}  // namespace lockstep
