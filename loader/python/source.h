#pragma once

#include <array>
#include <memory>

#include "base/array.h"
#include "loader/dataset.h"
#include "loader/python/processes.h"

namespace lockstep {

// The data sets and the metrics that a Python function returns.
class PythonSource : public std::enable_shared_from_this<PythonSource> {
 public:
  // What the data has to be made into.
  struct BatchSpec {
    std::vector<std::string> inputs;  // the model's, by name
    bool model_loss = false;          // so one of those may be the target
    std::int64_t classes = 0;         // unless 0, a target must be a class number
    std::int64_t seed = 0;
    bool ignores = false;        // or else kNoTarget
    bool any_target = false;     // no task reads it, so it may vary as the inputs do
    std::vector<Shape> shapes;   // of the inputs, if the model says
    bool may_vary = false;       // so fields are ragged where those have a -1
    bool probes_shapes = false;  // or else ragged fields are taken to vary, without a look at a few samples
    bool one_size_in_training = false;  // as mixing needs
    std::string run_folder;             // in which training samples are recorded; empty if they are not
    bool same_samples = false;          // They must equal those of the record.
    bool takes_digests = false;         // Only rank 0 of a start that trains needs those of all the data.
  };

  struct Opened {
    std::shared_ptr<const Dataset> dataset;
    bool has_target;
    std::string origin;
    std::vector<std::string> class_names;
  };

  PythonSource(const DataProcesses::Options& options, BatchSpec spec);

  bool has(Split split) const { return splits_[static_cast<int>(split)]; }
  // The samples of `source`, drawn as for `use`: in evaluation, the seed and the epoch have no say.
  Opened open(Split source, Split use);

  bool has_metrics() const { return has_metrics_; }
  // `results` is a safetensors file of `outputs.0` and so on, and of `targets.0` if there are any.
  std::vector<std::pair<std::string, double>> metrics(std::string_view results,
                                                      const std::function<void()>& while_waiting);

 private:
  class Samples;

  DataProcesses processes_;
  BatchSpec spec_;
  int workers_;
  std::array<bool, 2> splits_{};
  bool collates_ = false;
  bool has_metrics_ = false;
  std::string original_target_;  // its shape and type before it was sent, which the metrics get back
};

}  // namespace lockstep
