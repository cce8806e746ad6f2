#pragma once

#include <array>
#include <set>
#include <string>
#include <vector>

#include "worker/core/model_spec.h"
#include "worker/parallel/adopted.h"
#include "worker/parallel/layout.h"

namespace lockstep {

struct StoreSettings {
  int members = 1;
  bool vmapped = false;  // Vmapped members run as one model, and so share their leaves.
  at::ScalarType dtype = at::kFloat;
  bool channels_last = false;
  std::vector<std::string> freeze;  // Parameters that match these patterns are not trained.
  int slices_at_once = 0;           // This many virtual ranks run in parallel; it is 0 without them.
  bool trains = true;               // A model that is only evaluated needs no trainable weight.
};

// Returns the names of the tensors that get gradients.
std::set<std::string> trained_names(const ModelSpec& model, const std::vector<std::string>& freeze,
                                    const std::string& prefix);

// A store holds one rank's copy of a model's tensors, for each member of an array. They are views into a few
// flat buffers, so that a broadcast, an all-reduce or an update is one pass. Frozen weights are held apart.
//
// Members run in vmap chunks: one chunk of all when they are vmapped, and otherwise a chunk each.
class ParameterStore {
 public:
  enum Kind : std::uint8_t { kWeights, kFrozen, kBuffers, kCounters, kKinds };
  // Flats are a flat buffer of each kind: the store's own, or others of the same layout. kFrozen's is empty.
  using Flats = std::array<at::Tensor, kKinds>;

  // Autograd gives a gradient to each leaf, which is one slot's tensor for one chunk.
  struct Leaf {
    at::Tensor parameter;
    Range members;
  };

  // Flags and files put `prefix` before the tensors' names.
  ParameterStore(const ModelSpec& model, const Rank& rank, const StoreSettings& settings, std::string prefix);

  // Gives a member its first values: the stored ones, or a function of the seed and each tensor's name.
  void initialise(int member, std::int64_t seed);
  // Returns the first values of the frozen weights, which initialise() leaves out.
  Arrays first_frozen(int member, std::int64_t seed) const;
  // Releasing and loading both leave earlier views of the frozen weights stale. Loading is collective.
  void release_frozen();
  void load_frozen(const Rank& rank, const std::vector<Arrays>& values);

  const std::string& prefix() const { return prefix_; }
  int members() const { return members_; }
  int vmap_chunks() const { return vmapped_ ? 1 : members_; }
  bool channels_last() const { return channels_last_; }

  const Flats& flats() const { return flats_; }
  const at::Tensor& weights() const { return flats_[kWeights]; }
  const at::Tensor& buffers() const { return flats_[kBuffers]; }
  const at::Tensor& counters() const { return flats_[kCounters]; }
  // Returns the length of a flat buffer before it is padded to equal shards.
  std::int64_t length(Kind kind) const { return lengths_[kind]; }
  // Each thread of virtual ranks has the same weights and its own buffers. parallel_index() is the index.
  const std::vector<Flats>& slice_flats() const { return slice_flats_; }
  // Only the store of a Python module has adopted parameters and external tensors.
  AdoptedParameters& adopted() { return adopted_; }
  bool has_adopted() const { return !adopted_.empty(); }
  std::vector<ExternalTensor> external(int member) const {
    return external_ ? external_(member) : std::vector<ExternalTensor>();
  }
  // Constants are not weights, never change, and are the same for all members.
  NamedTensors constants() const;

  // Returns the frozen weights as hold_frozen() gives them. They are on the meta device until loaded.
  NamedTensors frozen() const;
  // Returns the part of the state dict that is frozen and shared by all members.
  NamedTensors shared_frozen() const;
  // Returns the names of all tensors that the members share, constants too.
  std::set<std::string> shared_names() const;

  // Trained parameters are in the order in which backward finishes them.
  const std::vector<Slot>& slots(Kind kind = kWeights) const { return slots_[kind]; }
  std::span<const Leaf> leaves(std::size_t slot) const {
    return std::span(leaves_).subspan(slot * vmap_chunks(), vmap_chunks());
  }

  // These two functions return each chunk's named tensors. Only those of trainable_for() get gradients.
  std::vector<Tensors> trainable_for(const std::vector<std::string>& names, const Flats& flats) const;
  std::vector<Tensors> views_for(const std::vector<std::string>& names, const Flats& flats) const;

  // Returns PyTorch's state dict, in which tied names have the same tensor.
  NamedTensors state_dict(int member) const { return state_dict(member, flats_); }
  NamedTensors state_dict(int member, const Flats& flats) const;
  // Returns the tensors that change in training and yet are not in the state dict.
  NamedTensors non_persistent(int member) const { return named(flats_, member, false); }

 private:
  struct Entry {
    TensorSpec spec;
    Kind kind = kKinds;  // A constant is of no kind.
    std::size_t slot = 0;
    at::Tensor constant;
  };

  void classify(const ModelSpec& model, const StoreSettings& settings, at::Device device);
  void lay_out(const std::vector<std::string>& backward_order, const Rank& rank, at::ScalarType dtype);
  void make_leaves();
  bool is_shared(const Entry& entry) const;
  Range members_of(int chunk) const { return vmapped_ ? Range{0, members_} : Range{chunk, 1}; }
  at::Tensor view(const Entry& entry, const Flats& flats, Range members) const;
  std::vector<Tensors> by_chunk_for(const std::vector<std::string>& names,
                                    const std::function<at::Tensor(const Entry&, int chunk)>& tensor) const;
  NamedTensors named(const Flats& flats, int member, bool in_state_dict) const;

  std::string prefix_;
  int members_;
  bool vmapped_;
  bool channels_last_;
  std::vector<Entry> entries_;  // in the model's order
  std::array<std::vector<Slot>, kKinds> slots_;
  std::array<std::int64_t, kKinds> lengths_{};
  Flats flats_;
  std::vector<Flats> slice_flats_;
  Tensors frozen_;  // indexed by slot
  std::vector<Leaf> leaves_;
  AdoptedParameters adopted_;
  std::function<std::vector<ExternalTensor>(int member)> external_;
};

constexpr std::array kChangedByForward{ParameterStore::kBuffers, ParameterStore::kCounters};

}  // namespace lockstep
