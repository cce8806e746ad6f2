#pragma once

#include <array>
#include <memory>

#include "base/array.h"
#include "loader/dataset.h"
#include "loader/python/processes.h"

namespace lockstep {

// A PythonSource gives the data sets and the metrics that a Python function returns.
class PythonSource : public std::enable_shared_from_this<PythonSource> {
 public:
  // A BatchSpec describes the batches that the model needs.
  struct BatchSpec {
    std::vector<std::string> inputs;  // the names of the model's inputs
    bool model_loss = false;          // The model computes its loss, so an input may be the target.
    std::int64_t classes = 0;         // Unless this is 0, a target must be a class number below it.
    std::int64_t seed = 0;
    bool ignores = false;        // If true, a target may also be kNoTarget.
    bool any_target = false;     // No task reads the target, so its shape may vary as the inputs' do.
    std::vector<Shape> shapes;   // the inputs' shapes, if the model states them
    bool may_vary = false;       // If true, a field is ragged where `shapes` has a -1.
    bool probes_shapes = false;  // If false, ragged fields are assumed to vary without probing samples.
    bool one_size_in_training = false;  // Mixup and CutMix need training samples of one size.
    std::string run_folder;             // Training samples are recorded here, unless it is empty.
    bool same_samples = false;          // The training samples must equal the recorded ones.
    bool takes_digests = false;         // Only rank 0 of a start that trains needs digests of all the data.
  };

  struct Opened {
    std::shared_ptr<const Dataset> dataset;
    bool has_target;
    std::string origin;
    std::vector<std::string> class_names;
  };

  PythonSource(const DataProcesses::Options& options, BatchSpec spec);

  bool has(Split split) const { return splits_[static_cast<int>(split)]; }
  // Opens the split `source` for the purpose `use`. Evaluation samples depend on neither seed nor epoch.
  Opened open(Split source, Split use);

  bool has_metrics() const { return has_metrics_; }
  // Calls the user's metrics on `results`, which writes a safetensors file of `outputs.N` and of any
  // `targets.N`.
  std::vector<std::pair<std::string, double>> metrics(const DataProcesses::Writer& results,
                                                      const std::function<void()>& while_waiting);

 private:
  class Samples;

  DataProcesses processes_;
  BatchSpec spec_;
  int workers_;
  std::array<bool, 2> splits_{};
  bool collates_ = false;
  bool has_metrics_ = false;
  std::string original_target_;  // The metrics get the target back in this shape and type.
};

}  // namespace lockstep
