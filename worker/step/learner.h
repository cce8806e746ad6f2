#pragma once

#include <optional>
#include <string>

#include "worker/optim/moving_average.h"
#include "worker/optim/optimizer.h"
#include "worker/parallel/reducer.h"
#include "worker/step/footprint.h"

namespace lockstep {

struct LearnerSetup {
  Rank rank;
  StoreSettings store;
  BucketSettings buckets;
  bool overlaps_backward = true;  // make_bucketed_reducer() explains this setting.
  OptimizerSettings optimizer;
  AverageSettings average;
};

// A ForwardProfile holds what a forward pass reports about its model.
struct ForwardProfile {
  std::optional<std::string>
      single_value_batch_norm;  // This module was the first to get one value per channel.
  std::int64_t activation_bytes = 0;
};

// A learner is one rank's replica of a model's tensors, with all that trains them. It does not know how the
// model computes: a task computes a loss from the store's leaves in any way, and gives that to
// Step::update(). A task has one learner or, like a GAN, several.
class Learner {
 public:
  // A task with several learners gives each a `prefix`, such as "generator.", for tensor names in files.
  Learner(const ModelSpec& model, const LearnerSetup& setup, const std::string& prefix = "");
  virtual ~Learner() = default;

  // Returns the state dict that is evaluated and exported, which has the moving average if there is one.
  NamedTensors exported(int member) const { return store.state_dict(member, evaluated_flats()); }
  const ParameterStore::Flats& evaluated_flats() const { return average ? average->flats() : store.flats(); }
  // Returns the tensors that an exact resume needs besides the state dict and the optimizer's.
  NamedTensors extra_state(int member) const;
  // Returns all memory that must be the same on every rank, except the frozen weights.
  Tensors flat_buffers() const;

  // The engine tells a subclass that runs the model what it needs to know through these hooks.

  // The store's frozen weights have moved, so views of them are stale. Until they are `loaded`, they have no
  // memory.
  virtual void rebind_frozen(bool /*loaded*/) {}
  // A step begins, whose forward and backward must use `peers` for any collective. Its batch may not be full.
  virtual void begin_step(Communicator& /*peers*/, bool /*is_full*/) {}
  // A model that draws random numbers in evaluation must start each batch from the seed that was set last.
  virtual bool draws_in_evaluation() const { return false; }
  virtual void set_evaluation_seed(std::uint64_t /*seed*/) {}
  // Forward passes add to `profile` until it is set to null.
  virtual void set_profile(ForwardProfile* /*profile*/) {}

  ParameterStore store;
  Gradients gradients;
  std::unique_ptr<Reducer> reducer;
  Optimizer optimizer;
  std::optional<MovingAverage> average;
  Footprint footprint;
  std::shared_ptr<const TrainerConfig>
      schedule;  // Unless it is null, this has the learner's own rate and schedule.
};

// Returns the learners' footprints added up, with the frozen weights as they are held.
Footprint footprint_of(const std::vector<Learner*>& learners);

// Returns how many updates have begun to change any of the learners.
std::int64_t updates_begun(const std::vector<Learner*>& learners);

// Runs `work`. If that runs out of the device's memory, throws an error that says what takes it.
void explaining_memory(Device& device, const std::vector<Learner*>& learners,
                       const std::function<void()>& work);

// Runs `work` as explaining_memory() does, and then logs what the memory has gone to.
void logging_memory(Device& device, const std::vector<Learner*>& learners, const std::function<void()>& work);

}  // namespace lockstep
