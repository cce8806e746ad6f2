#include <algorithm>

#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/frozen_file.h"
#include "worker/checkpoint/state_file.h"
#include "worker/checkpoint/tensor_files.h"
#include "worker/device/host_allocator.h"
#include "worker/rank/differing.h"
#include "worker/train/first_weights.h"
#include "worker/train/provenance.h"
#include "worker/train/replicated_state.h"

namespace lockstep {
namespace {

void overlay(Arrays& arrays, Arrays newer) {
  newer.merge(arrays);
  arrays = std::move(newer);
}

Arrays without_prefix(const Arrays& arrays, const std::string& prefix) {
  Arrays renamed;
  for (const auto& [name, array] : arrays) {
    if (name.starts_with(prefix)) renamed[name.substr(prefix.size())] = array;
  }
  return renamed;
}

void restart_averages(const std::vector<Learner*>& learners) {
  for (Learner* learner : learners) {
    if (learner->average) learner->average->restart();
  }
}

}  // namespace

void ReplicatedState::initialise(Pending& pending) {
  const TrainerConfig& config = context_.config.trainer();
  for (int member = 0; member < members_; ++member) {
    const std::int64_t seed =
        config.init_seed().empty() ? config.seed() : member_value(config.init_seed(), member);
    const bool as_the_first = member > 0 && context_.imported == nullptr && config.init_seed_size() <= 1;
    if (as_the_first) pending.frozen[member] = pending.frozen[0];
    for (Learner* learner : learners_) {
      learner->store.initialise(member, seed);
      for (const auto& [name, array] : as_the_first ? Arrays() : learner->store.first_frozen(member, seed))
        pending.frozen[member][learner->store.prefix() + name] = array;
    }
  }
}

void ReplicatedState::read_checkpoint(const Checkpoint& checkpoint, Pending& pending) {
  const auto read = [&](std::string_view solo_name, int member, const NamedTensors& targets, bool exactly) {
    const std::string name = member_file(solo_name, member, members_);
    return load_tensors(WholeWeights::of(checkpoint, name).arrays, (checkpoint.folder / name).string(),
                        targets, {exactly});
  };
  if (context_.imported != nullptr)
    initialise(pending);  // An imported model's constants are in no checkpoint.
  for (int member = 0; member < members_; ++member)
    overlay(pending.frozen[member], read(kModelFile, member, model_tensors(member), true));
  restart_averages(learners_);

  // An allowed change, of the optimizer say, may need state that was never stored. That starts at zero.
  const bool exactly =
      context_.mode().reads_training_data && context_.config.trainer().allow_change().empty();
  for (int member = 0; member < members_; ++member) {
    NamedTensors targets = optimizer_tensors(member);
    for (const auto& [name, tensor] : sharded_tensors(member))
      targets.push_back({name, tensor.to(at::kMeta)});
    pending.sharded[member] = read(kOptimizerFile, member, targets, exactly);
  }
}

void ReplicatedState::read_first_weights(Pending& pending) {
  initialise(pending);
  if (const TaskConfig& task = context_.config.task(); !task.init_checkpoint().empty()) {
    const fs::path path = weights_file_at(task.init_checkpoint());
    const Signature* model = context_.signature();
    if (model != nullptr && task.lora_alpha().empty()) refuse_other_alpha(*model, path);
    const Arrays arrays =
        renamed_for(model_tensors(0), model != nullptr ? model->checkpoint_names : CheckpointNames(),
                    without_wrappers(read_weights(path), path.string(), model_tensors(0)));
    const Match match{true,
                      {task.init_exclude().begin(), task.init_exclude().end()},
                      "; --init_exclude leaves tensors out"};
    for (int member = 0; member < members_; ++member)
      overlay(pending.frozen[member], load_tensors(arrays, path.string(), model_tensors(member), match));
  }
  restart_averages(learners_);
}

void ReplicatedState::distribute(Learner& learner, const Pending& pending, bool has_optimizer_state) {
  const std::string& prefix = learner.store.prefix();
  std::vector<Arrays> frozen;
  frozen.reserve(pending.frozen.size());
  for (const Arrays& member : pending.frozen) frozen.push_back(without_prefix(member, prefix));
  learner.store.load_frozen(context_.rank, frozen);
  learner.rebind_frozen(/*loaded=*/true);
  for (const at::Tensor& buffer : learner.flat_buffers()) context_.rank.broadcast(buffer);
  learner.store.adopted().push();
  for (int member = 0; member < members_; ++member) {
    Tensors external;
    std::ranges::transform(learner.store.external(member), std::back_inserter(external),
                           &ExternalTensor::tensor);
    broadcast_where_different(context_.rank, external);
  }
  if (!has_optimizer_state) return;

  learner.optimizer.distribute();
  for (std::size_t kind = 0; kind < learner.optimizer.sharded_kinds(); ++kind) {
    learner.optimizer.state().distribute(kind, [&] {
      for (int member = 0; const Arrays& stored : pending.sharded) {
        for (const auto& [name, tensor] : learner.optimizer.sharded_tensors(kind, member++)) {
          if (const auto array = stored.find(prefix + name); array != stored.end())
            copy_array(array->second, tensor);
        }
      }
    });
  }
}

void ReplicatedState::load_statefuls(const std::optional<Checkpoint>& checkpoint) {
  std::string bytes = first_state_file_;
  if (checkpoint) {
    const auto file = checkpoint->files.find(kStateFile);
    bytes = file == checkpoint->files.end() ? "" : file->second.view;
  }
  bytes = broadcast_text(context_.rank.host, std::move(bytes));
  together(context_.rank.host, [&] { load_state_file(bytes, task_.statefuls()); });
}

void ReplicatedState::load(const std::optional<Checkpoint>& checkpoint) {
  load_statefuls(checkpoint);  // These come first, since they may resize a Python module's buffers.
  frozen_verified_ = false;
  for (Learner* learner : learners_) {
    learner->optimizer.reset();
    learner->store.release_frozen();
    learner->rebind_frozen(/*loaded=*/false);
  }
  release_free_memory();
  Pending pending{std::vector<Arrays>(members_), std::vector<Arrays>(members_)};
  const auto explained = [this](const std::function<void()>& work) {
    try {
      work();
    } catch (const c10::OutOfMemoryError&) {
      throw footprint_of(learners_).out_of_memory(context_.rank.device.memory_use().limit);
    }
  };
  on_first_rank(context_.rank.host, [&] {
    explained([&] { checkpoint ? read_checkpoint(*checkpoint, pending) : read_first_weights(pending); });
  });
  explained([&] {
    for (Learner* learner : learners_) distribute(*learner, pending, checkpoint.has_value());
  });
  context_.rank.synchronize();
  pending = {};
  release_free_memory();
}

}  // namespace lockstep
