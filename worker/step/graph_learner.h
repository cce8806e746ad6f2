#pragma once

#include "worker/compile/executable.h"
#include "worker/compile/inductor/settings.h"
#include "worker/core/parallel_for.h"
#include "worker/step/learner.h"

namespace lockstep {

struct GraphSettings {
  bool sync_batch_norm = false;
  bool native_kernels = false;
  bool mixed_precision = false;
  bool deterministic = false;
  bool print_graphs = false;
  std::vector<std::string> unfused;    // Modules that match these patterns keep LibTorch's operators.
  std::vector<std::string> recompute;  // Backward recomputes matching modules. With "auto", it chooses them.
  std::optional<inductor::Settings> compile;
};

struct GraphLearnerSetup : LearnerSetup {
  GraphSettings graph;
};

// This learner's model is a pair of graphs, which it compiles and runs over its store's tensors.
class GraphLearner : public Learner {
 public:
  // A model that depends on its tensors' strides gets neither vmap nor channels last, even if `setup` asks.
  GraphLearner(const Model& model, const GraphLearnerSetup& setup, const std::string& prefix = "");

  // These two return the outputs of each member of the vmap chunk. Evaluation uses the moving average.
  std::vector<Tensors> train(int chunk, const Tensors& inputs, Feed feed = Feed::kShared) const;
  std::vector<Tensors> evaluate(int chunk, const Tensors& inputs, Feed feed = Feed::kShared) const;
  // Runs the training graph within another model's update, without changing the running statistics or giving
  // the weights a gradient.
  std::vector<Tensors> forward_frozen(int chunk, const Tensors& inputs, Feed feed = Feed::kShared);
  // Runs the graph that counts the denominators of the model's loss.
  std::vector<Tensors> count(int chunk, const Tensors& inputs) const;

  void rebind_frozen(bool loaded) override;
  void begin_step(Communicator& peers, bool is_full) override;
  bool draws_in_evaluation() const override { return draws_in_evaluation_; }
  void set_evaluation_seed(std::uint64_t seed) override { thread().evaluation_seed = seed; }
  void set_profile(ForwardProfile* profile) override { profile_ = profile; }

 private:
  // Each thread of virtual ranks has its own bindings. The vectors are indexed by chunk.
  struct Thread {
    std::vector<Tensors> trained;
    std::vector<Tensors> detached;  // The first forward_frozen() makes these views.
    std::uint64_t evaluation_seed = 0;
  };

  Thread& thread() { return threads_[parallel_index()]; }
  const Thread& thread() const { return threads_[parallel_index()]; }
  CompileOptions compile_options() const;
  void compile_graphs();
  std::unique_ptr<Executable> with_generated_code(const inductor::Settings& settings, CompileOptions options,
                                                  const PassObserver& printer) const;
  void bind_tensors();
  // Only full steps are worth generating code for.
  Executable& training() const { return generated_ && is_full_step_ ? *generated_ : *training_; }
  std::vector<Tensors> run(Executable& executable, const Tensors& parameters, const Tensors& inputs,
                           Feed feed) const;

  Model model_;
  GraphSettings settings_;
  Rank rank_;
  Communicator* step_peers_;
  std::set<std::string> recomputed_modules_;
  CompileOptions compiled_with_;
  std::unique_ptr<Executable> training_;
  std::unique_ptr<Executable> generated_;  // With --compile, this is the training graph as generated code.
  std::unique_ptr<Executable> evaluation_;
  std::unique_ptr<Executable> counting_;
  // Each chunk passes these tensors to the evaluation graph and to the counting graph.
  std::vector<Tensors> evaluated_;
  std::vector<Tensors> counted_;
  std::vector<Thread> threads_;
  ForwardProfile* profile_ = nullptr;
  bool is_full_step_ = false;
  bool draws_in_evaluation_;
};

}  // namespace lockstep
