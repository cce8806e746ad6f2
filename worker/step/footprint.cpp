#include "worker/step/footprint.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "worker/parallel/frozen.h"
#include "worker/parallel/sum_tree.h"
#include "worker/step/learner.h"

namespace lockstep {

Footprint Footprint::of(const ModelSpec& model, const LearnerSetup& setup, const std::string& prefix) {
  const StoreSettings& store = setup.store;
  const auto bytes = [](const TensorSpec& spec, at::ScalarType type) {
    return count_elements(spec.shape) * static_cast<std::int64_t>(at::elementSize(type));
  };
  Footprint parts;
  const std::set<std::string> trained = trained_names(model, store.freeze, prefix);
  for (const TensorSpec& spec : model.tensors) {
    if (trained.contains(spec.name)) {
      parts.gradients += store.members * bytes(spec, store.dtype);
    } else if (spec.role == TensorSpec::Role::kParameter || spec.role == TensorSpec::Role::kFrozen) {
      parts.frozen += bytes(spec, spec.stored ? held_type(spec.stored->type, store.dtype) : store.dtype);
    }
  }
  parts.weights = parts.gradients * (setup.average.decay > 0 ? 2 : 1);
  for (const auto& [name, rule] : setup.optimizer.rules)
    parts.optimizer = std::max(parts.optimizer, parts.gradients * std::ssize(rule.state));
  if (wants_shards(parts.gradients, setup.rank.peers, setup.buckets))
    parts.optimizer /= setup.rank.peers.size();
  if (const Slices slices(setup.rank.peers, setup.buckets.virtual_ranks); slices.are_virtual)
    parts.gradients *= store.slices_at_once + SumTree(slices).most_held;
  return parts;
}

std::string Footprint::text() const {
  return fmt::format("weights {}{}, gradients {}, optimizer {}", size_text(weights),
                     frozen > 0 ? fmt::format(" and {} frozen", size_text(frozen)) : "", size_text(gradients),
                     size_text(optimizer));
}

Error Footprint::out_of_memory(std::int64_t limit) const {
  using Part = std::pair<std::int64_t, std::string_view>;
  const std::array<Part, 4> parts{{
      {weights,
       "the weights and their gradients take most: --freeze some, train LoRA adapters, or have fewer "
       "members in an array"},
      {frozen, "the frozen weights take most: store them in bfloat16, in the model or its --init_checkpoint"},
      {optimizer,
       "the optimizer takes most: divide it among more ranks with --shard_update on, or choose an "
       "--optimizer with less state, such as lion or sgd"},
      {activations,
       "the activations take most: they shrink with --batch_size, or auto, under a fixed "
       "--global_batch_size; in "
       "training also with --recompute, in evaluation with --eval_batch_size or without the metrics that "
       "keep its outputs, and in an array with --fusion "
       "off"},
  }};
  return failure("out of memory: a rank has {} (--memory_limit_mb), for {}{}; {}", size_text(limit), text(),
                 activations > 0 ? ", activations over " + size_text(activations) : "",
                 std::ranges::max(parts, {}, &Part::first).second);
}

}  // namespace lockstep
