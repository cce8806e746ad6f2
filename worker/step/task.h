#pragma once

#include <functional>
#include <span>
#include <vector>

#include "loader/dataset.h"
#include "loader/sample_order.h"
#include "worker/core/assets.h"
#include "worker/core/batch.h"
#include "worker/core/metrics.h"
#include "worker/core/stateful.h"
#include "worker/step/learner.h"
#include "worker/step/predictor.h"

namespace lockstep {

// A count is a tensor where it depends on the data, so that the host need not wait for it.
using Count = std::variant<double, at::Tensor>;

// The loss is the sum over its terms of sum / count. `sum` is over the samples at hand, and `count` over the
// whole global batch, so that slices and micro-batches of any size add up to the true mean.
struct LossTerm {
  at::Tensor sum;
  Count count;
};

using LossTerms = std::vector<LossTerm>;

inline std::string fingerprint_of(const Dataset& dataset) {
  if (dataset.size() == kUnknownCount) return "a stream";
  return std::to_string(dataset.size()) + " samples with checksum " + dataset.fingerprint();
}

// A task sees one training step through this interface.
class Step {
 public:
  // A Loss returns, for a micro-batch, the loss of each member in one of the learner's vmap chunks.
  using Loss = std::function<std::vector<LossTerms>(const Batch& batch, int chunk)>;
  using Counter = std::function<at::Tensor(const Batch& batch)>;
  // IfNone says what the next update() does if nothing at all was counted.
  enum class IfNone : std::uint8_t { kUpdate, kChangeNothing };

  virtual ~Step() = default;

  virtual std::int64_t global_size() const = 0;
  // Returns where the step's global batch begins.
  virtual Cursor cursor() const = 0;
  // Returns the sum over all slices of what `in` counts in each, or global_size() if it returns no tensor. A
  // total of 0 is given as 1, to divide by.
  virtual Count count(const Counter& in, IfNone if_none = IfNone::kUpdate) = 0;
  // Sums counts that take a part of the model to compute, and so calls `in` for each micro-batch. The counts
  // have `shape`, which is [members, terms]. Unless the task can be replayed, `in` draws the same random
  // numbers as the next update()'s loss will.
  virtual at::Tensor counts(const Counter& in, const Shape& shape, IfNone if_none) = 0;
  // Runs forward and backward on this rank's micro-batches, sums over the ranks, and updates `learner` once.
  virtual void update(Learner& learner, const Loss& loss) = 0;
};

// A task owns its data, models, loss and metrics, and defines a step. The loop sees only this interface.
class Task {
 public:
  virtual ~Task() = default;

  // The task is asked only for a split that the mode uses.
  virtual const Dataset& dataset(Split split) const = 0;
  virtual std::vector<Learner*> learners() = 0;
  // A task with Statefuls is never captured, since a replay would not change them.
  virtual Statefuls statefuls() { return {}; }

  // The step must make the same updates on every rank. It may be captured once as a CUDA graph and replayed,
  // so whatever changes from step to step has to come from the batch or from tensors.
  virtual void train(Step& step) = 0;
  // A task that returns false is never captured, and so may use host values that change.
  virtual bool can_replay() const { return true; }
  // Returns whether evaluate(), and the functions that train() gives its Step, may run on several threads at
  // once. Virtual ranks then run in parallel.
  virtual bool is_thread_safe() const { return false; }

  // Returns, for a non-empty batch of `split`, a float64 vector that adds up over batches and ranks. It has
  // each member's evaluation_sums() in turn.
  virtual at::Tensor evaluate(const Batch& batch, Split split) = 0;
  virtual std::size_t evaluation_sums() const = 0;
  // Returns one member's metrics, from its sums over the whole split.
  virtual Evaluation summarise(std::span<const double> sums) const = 0;

  // If samples may have no label, the task is asked whether all of a non-empty batch have none.
  virtual bool may_lack_labels() const { return false; }
  virtual bool lacks_labels(const Batch& /*batch*/, Split /*split*/) { return false; }

  // Returns null for a task that can't predict.
  virtual Predictor* predictor() { return nullptr; }

  // Only rank 0 calls pictures() and examples(), so they must issue no collective. pictures() shows how each
  // member is doing. examples() returns up to `count` augmented training samples, if those are images.
  virtual std::vector<Picture> pictures() const { return {}; }
  virtual std::vector<Example> examples(std::int64_t /*count*/) const { return {}; }

  // The results of these four functions are exported with the weights.
  virtual std::int64_t class_count() const { return 0; }
  virtual bool multi_label() const { return false; }
  virtual std::vector<std::string> class_names() const { return {}; }
  virtual Assets assets() const { return {}; }
};

inline bool is_replayable(Task& task) { return task.can_replay() && task.statefuls().empty(); }

}  // namespace lockstep
