#pragma once

#include <array>
#include <set>
#include <string>
#include <vector>

#include "worker/graph/graph.h"
#include "worker/parallel/layout.h"

namespace lockstep {

struct StoreSettings {
  int members = 1;
  bool vmapped = false;  // whether the members run as one model, and so share their leaves
  at::ScalarType dtype = at::kFloat;
  bool channels_last = false;
  std::vector<std::string> freeze;  // patterns of parameters that are not trained
  // Frozen weights then come from load_frozen(), and lie in no flat buffer.
  bool shares_frozen = false;
  int slices_at_once = 0;  // of virtual ranks; 0 without them
  bool trains = true;  // if not, a model may have no trained weight, and then takes no memory for gradients
};

// The names of the tensors that get gradients.
std::set<std::string> trained_names(const Model& model, const std::vector<std::string>& freeze,
                                    const std::string& prefix);

// One rank's copy of a model's tensors, for each member of an array. They are views into a few flat buffers,
// so that a broadcast, an all-reduce or an update is one pass.
//
// Members run in vmap chunks: one chunk of all when they are vmapped, and otherwise a chunk each.
class ParameterStore {
 public:
  enum Kind : std::uint8_t { kWeights, kFrozen, kBuffers, kCounters, kKinds };
  // A flat buffer of each kind: the store's own, or others of the same layout.
  using Flats = std::array<at::Tensor, kKinds>;

  // What autograd gives a gradient: one slot's tensor, for one chunk.
  struct Leaf {
    at::Tensor parameter;
    Range members;
  };

  // `prefix` is what flags and files put before its tensors' names.
  ParameterStore(const Model& model, const Rank& rank, const StoreSettings& settings, std::string prefix);

  // Gives a member an imported model's own values, or a function of the seed and each tensor's name.
  void initialise(int member, std::int64_t seed);
  // What initialise() leaves out with `shares_frozen`.
  Arrays first_frozen(int member, std::int64_t seed) const;

  const std::string& prefix() const { return prefix_; }
  int members() const { return members_; }
  int vmap_chunks() const { return vmapped_ ? 1 : members_; }
  bool channels_last() const { return channels_last_; }

  const Flats& flats() const { return flats_; }
  const at::Tensor& weights() const { return flats_[kWeights]; }
  const at::Tensor& buffers() const { return flats_[kBuffers]; }
  const at::Tensor& counters() const { return flats_[kCounters]; }
  // Of a flat buffer, before it is padded to equal shards.
  std::int64_t length(Kind kind) const { return lengths_[kind]; }
  // What a virtual rank trains with, by parallel_index(): the same weights, and buffers of its own.
  const std::vector<Flats>& slice_flats() const { return slice_flats_; }
  // They are no weights, never change, and are the same for all members.
  NamedTensors constants() const;

  // With `shares_frozen`, as hold_frozen() gives them. Until they are loaded, they are on the meta device.
  NamedTensors frozen() const;
  // The part of the state dict that is frozen, and one tensor for all members.
  NamedTensors shared_frozen() const;

  // Trained parameters are in the order in which backward finishes them.
  const std::vector<Slot>& slots(Kind kind = kWeights) const { return slots_[kind]; }
  std::span<const Leaf> leaves(std::size_t slot) const {
    return std::span(leaves_).subspan(slot * vmap_chunks(), vmap_chunks());
  }

  // By chunk, the tensors that a graph names, as an Executable takes them. Only the first form gets
  // gradients.
  std::vector<Tensors> trainable_for(const TensorNames& names, const Flats& flats) const;
  std::vector<Tensors> views_for(const TensorNames& names, const Flats& flats) const;

  // PyTorch's state dict; tied names have the same tensor.
  NamedTensors state_dict(int member) const { return state_dict(member, flats_); }
  NamedTensors state_dict(int member, const Flats& flats) const { return named(flats, member, true); }
  // What changes in training, and yet is not in the state dict.
  NamedTensors non_persistent(int member) const { return named(flats_, member, false); }

 protected:
  // Of the tensors that are one for all members.
  std::set<std::string> shared_names() const;
  // Both leave earlier views of the frozen weights stale. Loading is collective.
  void reset_frozen();
  void load_frozen(const Rank& rank, const std::vector<Arrays>& values);

 private:
  struct Entry {
    TensorSpec spec;
    Kind kind = kKinds;  // none, for a constant
    std::size_t slot = 0;
    at::Tensor constant;
  };

  void classify(const Model& model, const StoreSettings& settings, at::Device device);
  void lay_out(const Graph& training, const Rank& rank, at::ScalarType dtype);
  bool is_held_apart(const Entry& entry) const { return shares_frozen_ && entry.kind == kFrozen; }
  bool is_shared(const Entry& entry) const;
  Range members_of(int chunk) const { return vmapped_ ? Range{0, members_} : Range{chunk, 1}; }
  at::Tensor view(const Entry& entry, const Flats& flats, Range members) const;
  std::vector<Tensors> by_chunk_for(const TensorNames& names,
                                    const std::function<at::Tensor(const Entry&, int chunk)>& tensor) const;
  NamedTensors named(const Flats& flats, int member, bool in_state_dict) const;

  std::string prefix_;
  int members_;
  bool vmapped_;
  bool channels_last_;
  bool shares_frozen_;
  std::vector<Entry> entries_;  // in the model's order
  std::array<std::vector<Slot>, kKinds> slots_;
  std::array<std::int64_t, kKinds> lengths_{};
  Flats flats_;
  std::vector<Flats> slice_flats_;
  Tensors frozen_;  // by slot
  std::vector<Leaf> leaves_;
};

constexpr std::array kChangedByForward{ParameterStore::kBuffers, ParameterStore::kCounters};

}  // namespace lockstep
