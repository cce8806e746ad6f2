#pragma once

#include <optional>

#include "worker/compile/executable.h"
#include "worker/compile/inductor/settings.h"
#include "worker/core/parallel_for.h"
#include "worker/optim/moving_average.h"
#include "worker/optim/optimizer.h"

namespace lockstep {

struct ReplicaSettings {
  // As asked for. A model that depends on its strides gets neither vmap nor channels last.
  StoreSettings store;
  AverageSettings ema;
  bool sync_batch_norm = false;
  bool native_kernels = false;
  bool mixed_precision = false;
  bool deterministic = false;
  bool print_graphs = false;
  std::vector<std::string> unfused;    // patterns of modules
  std::vector<std::string> recompute;  // likewise, or "auto"
  std::optional<inductor::Settings> compile;
};

// All that a Replica or a Learner is made from, apart from its model. A task's Context converts to one.
struct LearnerSetup {
  Rank rank;
  ReplicaSettings replica;
  ReducerSettings reducer;
  OptimizerSettings optimizer;
};

// One rank's copy of a model, ready to run: its tensors, and its two graphs compiled.
class Replica : public ParameterStore {
 public:
  Replica(const Model& model, const Rank& rank, const ReplicaSettings& settings,
          std::string name_prefix = "");
  Replica(const Model& model, const LearnerSetup& setup, std::string name_prefix = "")
      : Replica(model, setup.rank, setup.replica, std::move(name_prefix)) {}

  // Loading is collective. The graphs are compiled again if the weights come in another form than expected.
  void release_frozen();
  void load_frozen(const std::vector<Arrays>& values);

  // The outputs of each member of the vmap chunk. Evaluation uses the moving average, if there is one.
  std::vector<Tensors> train(int chunk, const Tensors& inputs, Feed feed = Feed::kShared) const;
  std::vector<Tensors> evaluate(int chunk, const Tensors& inputs, Feed feed = Feed::kShared) const;
  // train(), within another model's update: the weights get no gradient, and the running statistics stay.
  std::vector<Tensors> forward_frozen(int chunk, const Tensors& inputs, Feed feed = Feed::kShared);
  // The outputs of the model's counting graph, likewise.
  std::vector<Tensors> count(int chunk, const Tensors& inputs) const;
  // Whether what follows is a full step. Only those are worth generating code for.
  void set_full_step(bool is_full) { is_full_step_ = is_full; }
  // Until it is replaced, `observer` sees each node that runs.
  void observe(NodeObserver observer) { observer_ = std::move(observer); }

  // Whether evaluate() draws random numbers. It then starts from this seed, for each chunk.
  bool draws_in_evaluation() const { return draws_in_evaluation_; }
  void set_evaluation_seed(std::uint64_t seed) { thread().evaluation_seed = seed; }

  bool has_average() const { return average_.has_value(); }
  // These do nothing without a moving average.
  void restart_average();
  void set_average_step(std::int64_t step);
  void update_average(const at::Tensor& only_if = {});

  // The state dict of what is evaluated.
  NamedTensors exported(int member) const { return state_dict(member, evaluated_flats()); }
  // What an exact resume needs besides the state dict.
  NamedTensors extra_state(int member) const;
  // All memory that must be the same on every rank, but for frozen().
  Tensors flat_buffers() const;

 private:
  // What each of the threads that run side by side has for itself. The vectors are by chunk.
  struct Thread {
    std::vector<Tensors> trained;
    std::vector<Tensors> detached;  // made at the first forward_frozen()
    std::uint64_t evaluation_seed = 0;
  };

  Thread& thread() { return threads_[parallel_index()]; }
  const Thread& thread() const { return threads_[parallel_index()]; }
  const Flats& evaluated_flats() const { return average_ ? average_->flats() : flats(); }
  CompileOptions compile_options() const;
  void compile_graphs();
  std::unique_ptr<Executable> with_generated_code(const inductor::Settings& settings, CompileOptions options,
                                                  const PassObserver& printer) const;
  void bind_tensors();
  Executable& training() const { return generated_ && is_full_step_ ? *generated_ : *training_; }
  std::vector<Tensors> run(Executable& executable, const Tensors& parameters, const Tensors& inputs,
                           Feed feed) const;

  Model model_;
  ReplicaSettings settings_;
  Rank rank_;
  std::set<std::string> recomputed_;  // modules
  CompileOptions compiled_with_;
  std::optional<MovingAverage> average_;
  std::unique_ptr<Executable> training_;
  std::unique_ptr<Executable> generated_;  // training_, with --compile
  std::unique_ptr<Executable> evaluation_;
  std::unique_ptr<Executable> counting_;
  // What each chunk's calls pass to those.
  std::vector<Tensors> evaluated_;
  std::vector<Tensors> counted_;
  std::vector<Thread> threads_;
  NodeObserver observer_;
  bool is_full_step_ = false;
  bool draws_in_evaluation_;
};

}  // namespace lockstep
