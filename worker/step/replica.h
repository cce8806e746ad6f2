#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "worker/parallel/layout.h"

namespace lockstep {

// What the evaluation of a single sample shows of a model.
struct Probe {
  std::optional<std::string> single_value_batch_norm;  // the first that got one value per channel
  std::int64_t bytes_per_sample = 0;                   // of all results
};

// Whether a chunk's members get the same inputs, or each input is [members, ...].
enum class Feed : std::uint8_t { kShared, kPerMember };

// One rank's copy of a model, or of each member of an array. Its tensors are views into a few flat buffers,
// so that a broadcast, an all-reduce or an update is one pass.
//
// Members run in chunks: one chunk of all when they are fused, and otherwise a chunk each.
class Replica {
 public:
  // What autograd gives a gradient: one slot's tensor, for one chunk.
  struct Leaf {
    at::Tensor parameter;
    Range members;
  };

  // `prefix` is what flags and files put before its tensors' names.
  Replica(const Model& model, const Context& context, std::string prefix = "");
  ~Replica();

  // An imported model's own values, or a function of the seed and each tensor's name.
  void initialise(int member, std::int64_t seed);

  const std::string& prefix() const { return prefix_; }

  int members() const { return members_; }
  int vmap_chunks() const { return vmapped_ ? 1 : members_; }
  bool channels_last() const { return channels_last_; }
  // The outputs of each member of the chunk. Evaluation uses the moving average, if there is one.
  std::vector<Tensors> train(int chunk, const Tensors& inputs, Feed feed = Feed::kShared) const;
  std::vector<Tensors> evaluate(int chunk, const Tensors& inputs, Feed feed = Feed::kShared) const;
  // train(), within another model's update: the weights get no gradient, and the running statistics stay.
  std::vector<Tensors> forward_frozen(int chunk, const Tensors& inputs, Feed feed = Feed::kShared);

  // PyTorch's state dict; tied names have the same tensor.
  NamedTensors state_dict(int member) const { return named(live_, member, true); }
  NamedTensors exported(int member) const { return named(average_ ? *average_ : live_, member, true); }
  // What else an exact resume needs: the average, and buffers that are not in the state dict.
  NamedTensors extra_state(int member) const;
  Tensors flat_buffers() const;

  void restart_average();
  void update_average();

  // The parameters that are trained, in the order in which backward finishes them.
  const std::vector<Slot>& slots() const { return slots_[kWeights]; }
  std::span<const Leaf> leaves(std::size_t slot) const {
    return std::span(leaves_).subspan(slot * vmap_chunks(), vmap_chunks());
  }
  const at::Tensor& weights() const { return live_[kWeights]; }
  const at::Tensor& buffers() const { return live_[kBuffers]; }
  const at::Tensor& counters() const { return live_[kCounters]; }
  const std::vector<Slot>& buffer_slots() const { return slots_[kBuffers]; }
  const std::vector<Slot>& counter_slots() const { return slots_[kCounters]; }

  // evaluate() adds what it sees to `probe`, unless that is null.
  void watch(Probe* probe) { probe_ = probe; }

  // Release 0.1's names.
  int groups() const { return vmap_chunks(); }
  std::vector<Tensors> lend(int chunk, const Tensors& inputs, Feed feed = Feed::kShared) {
    return forward_frozen(chunk, inputs, feed);
  }

 private:
  enum Kind : std::uint8_t { kWeights, kFrozen, kBuffers, kCounters, kKinds };
  using Flats = std::array<at::Tensor, kKinds>;
  struct Entry;
  struct Runner;

  Range members_of(int chunk) const { return vmapped_ ? Range{0, members_} : Range{chunk, 1}; }
  void lay_out(const Model& model);
  std::vector<Runner> make_runners(Graph graph, const Flats& flats, bool with_gradients);
  at::Tensor view(const Entry& entry, const Flats& flats, Range members) const;
  NamedTensors named(const Flats& flats, int member, bool in_state_dict) const;

  const Context& context_;
  std::string prefix_;
  int members_;
  bool vmapped_;
  bool channels_last_;
  std::set<std::string> unfused_;
  std::vector<Entry> entries_;  // in the model's order
  std::array<std::vector<Slot>, kKinds> slots_;
  Flats live_;
  std::optional<Flats> average_;
  std::vector<Leaf> leaves_;
  std::vector<Runner> training_;  // by chunk
  std::vector<Runner> evaluation_;
  std::vector<Runner> frozen_;  // made at the first loan
  Probe* probe_ = nullptr;
};

}  // namespace lockstep
