#include "worker/train/replicated_state.h"

#include <algorithm>

#include "base/checksum.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/frozen_file.h"
#include "worker/device/host_allocator.h"
#include "worker/train/first_weights.h"
#include "worker/train/provenance.h"

namespace lockstep {
namespace {

void overlay(Arrays& arrays, Arrays newer) {
  newer.merge(arrays);
  arrays = std::move(newer);
}

Arrays without_prefix(const Arrays& arrays, const std::string& prefix) {
  Arrays own;
  for (const auto& [name, array] : arrays) {
    if (name.starts_with(prefix)) own[name.substr(prefix.size())] = array;
  }
  return own;
}

void restart_averages(const std::vector<Learner*>& learners) {
  for (Learner* learner : learners) {
    if (learner->average) learner->average->restart();
  }
}

NamedTensors sharded_state(const Optimizer& optimizer, int member) {
  NamedTensors tensors;
  for (std::size_t kind = 0; kind < optimizer.sharded_kinds(); ++kind)
    std::ranges::copy(optimizer.sharded_tensors(kind, member), std::back_inserter(tensors));
  return tensors;
}

}  // namespace

ReplicatedState::ReplicatedState(const Context& context, Task& task)
    : context_(context),
      learners_(task.learners()),
      members_(member_count(context.config)),
      without_weights_{{}, task.class_names(), task.assets(), provenance_of(context.config, task)} {}

NamedTensors ReplicatedState::of_all(const Selection& tensors) const {
  NamedTensors all;
  for (const Learner* learner : learners_) {
    for (const auto& [name, tensor] : tensors(*learner))
      all.push_back({learner->store.prefix() + name, tensor});
  }
  return all;
}

NamedTensors ReplicatedState::model_tensors(int member) const {
  return of_all([&](const Learner& learner) { return learner.store.state_dict(member); });
}

// But for the sharded ones.
NamedTensors ReplicatedState::optimizer_tensors(int member) const {
  return of_all([&](const Learner& learner) {
    NamedTensors tensors = learner.optimizer.tensors(member);
    std::ranges::copy(learner.extra_state(member), std::back_inserter(tensors));
    return tensors;
  });
}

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
  if (context_.imported != nullptr) initialise(pending);  // its constants are in no checkpoint
  for (int member = 0; member < members_; ++member)
    overlay(pending.frozen[member], read(kModelFile, member, model_tensors(member), true));
  restart_averages(learners_);

  // An allowed change, of the optimizer say, may need state that was never stored. That starts at zero.
  const bool exactly =
      context_.mode().reads_training_data && context_.config.trainer().allow_change().empty();
  for (int member = 0; member < members_; ++member) {
    NamedTensors targets = optimizer_tensors(member);
    for (const auto& [name, tensor] :
         of_all([&](const Learner& learner) { return sharded_state(learner.optimizer, member); }))
      targets.push_back({name, tensor.to(at::kMeta)});
    pending.sharded[member] = read(kOptimizerFile, member, targets, exactly);
  }
  loaded_frozen_file_ = checkpoint.manifest.frozen();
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

void ReplicatedState::load(const std::optional<Checkpoint>& checkpoint) {
  context_.rank.activity.enter(Phase::kCheckpoint);
  writer_.reset();  // it refers to the frozen weights
  frozen_file_.reset();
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

void ReplicatedState::verify(std::int64_t step) {
  if (context_.rank.host.size() == 1) return;
  context_.rank.synchronize();
  Checksum checksum;
  const auto add = [&](std::string_view bytes) {
    checksum.add(bytes);
    context_.rank.activity.heartbeat().beat();
  };
  for (const Learner* learner : learners_) {
    for (const at::Tensor& buffer : learner->flat_buffers()) stream_bytes(buffer, add);
    for (const auto& [name, tensor] : frozen_verified_ ? NamedTensors() : learner->store.frozen())
      stream_bytes(tensor, add);
  }
  frozen_verified_ = true;
  if (const auto odd = odd_one_out(context_.rank.host, checksum.hex())) {
    throw AgreedError(
        ExitCode::kFailed,
        fmt::format(
            "rank {} on {}, step {}: its replica has drifted from that of rank {} (checksum {}, not {}); "
            "nothing was saved since the last check",
            odd->rank, odd->host, step, odd->usual_rank, odd->text, odd->usual_text));
  }
}

// The names that model files leave to the frozen file. What differs between members stays in theirs.
std::set<std::string> ReplicatedState::left_out() const {
  std::set<std::string> names;
  if (context_.config.trainer().save_frozen()) return names;
  for (const Learner* learner : learners_) {
    for (const auto& [name, tensor] : learner->store.shared_frozen())
      names.insert(learner->store.prefix() + name);
  }
  return names;
}

const std::optional<Manifest::File>& ReplicatedState::frozen_file() {
  if (frozen_file_ || left_out().empty()) return frozen_file_;
  const NamedTensors tensors = of_all([](const Learner& learner) { return learner.store.shared_frozen(); });
  frozen_file_ = write_frozen_file(context_.config.trainer().model_dir(), tensors, loaded_frozen_file_);
  return frozen_file_;
}

TensorFile ReplicatedState::model_file(int member, NamedTensors tensors) {
  std::erase_if(tensors,
                [names = left_out()](const NamedTensor& named) { return names.contains(named.name); });
  TensorFile file{member_file(kModelFile, member, members_), std::move(tensors)};
  if (const auto& frozen = frozen_file()) file.metadata[kFrozenKey] = frozen->name();
  return file;
}

Export ReplicatedState::export_of(Range members) {
  Export result = without_weights_;
  for (int member = members.begin; member < members.begin + members.size; ++member) {
    result.files.push_back(
        model_file(member, of_all([&](const Learner& learner) { return learner.exported(member); })));
  }
  return result;
}

void ReplicatedState::write_export(int member, const fs::path& folder) {
  export_of({member, 1}).write(folder);
}

std::vector<CheckpointWriter::GatherGroup> ReplicatedState::gather_groups() const {
  std::vector<CheckpointWriter::GatherGroup> gather_groups;
  for (Learner* learner : learners_) {
    for (std::size_t kind = 0; kind < learner->optimizer.sharded_kinds(); ++kind) {
      CheckpointWriter::GatherGroup& group = gather_groups.emplace_back();
      group.collect = [learner, kind] { learner->optimizer.state().collect(kind); };
      for (const auto& [name, tensor] : learner->optimizer.sharded_tensors(kind, 0))
        group.names.insert(learner->store.prefix() + name);
    }
  }
  return gather_groups;
}

CheckpointWriter::Contents ReplicatedState::contents() {
  CheckpointWriter::Contents contents{.exported = export_of({0, members_}), .gather_groups = gather_groups()};
  std::set<std::string> steps;
  for (const Learner* learner : learners_) {
    for (const Slot& slot : learner->store.slots())
      steps.insert(learner->store.prefix() + slot.name + ".step");
    // They are views of one buffer.
    if (const NamedTensors frozen = learner->store.frozen(); !frozen.empty())
      contents.constant.push_back(frozen.front().tensor);
  }
  for (int member = 0; member < members_; ++member) {
    NamedTensors state = optimizer_tensors(member);
    std::ranges::copy(
        of_all([&](const Learner& learner) { return sharded_state(learner.optimizer, member); }),
        std::back_inserter(state));
    contents.checkpoint.push_back(model_file(member, model_tensors(member)));
    contents.checkpoint.push_back({member_file(kOptimizerFile, member, members_), std::move(state), steps});
  }
  return contents;
}

void ReplicatedState::prepare_saves(const std::optional<FolderClaim>& claim) {
  claim_.emplace(RunFolder{context_.config.trainer().model_dir()},
                 broadcast_text(context_.rank.host, claim ? claim->token() : ""));
  for (Learner* learner : learners_) learner->optimizer.state().share();
}

void ReplicatedState::save(Manifest manifest) {
  if (context_.rank.host.rank() != 0) {
    for (const CheckpointWriter::GatherGroup& group : gather_groups()) group.collect();
    return;
  }
  const TrainerConfig& config = context_.config.trainer();
  const CheckpointWriter::Settings settings{
      {config.model_dir()}, config.max_to_keep(), config.checkpoint_buffer_mb() * (1 << 20)};
  start_write(writer_ ? *writer_ : writer_.emplace(context_.rank, settings, contents()), std::move(manifest));
}

void ReplicatedState::amend_save(const Manifest& manifest) {
  if (!writer_) return;  // as on every rank but the first
  writer_->wait();
  CheckpointStore(context_.config.trainer().model_dir()).commit(manifest, {}, /*keep=*/0);
}

bool ReplicatedState::save_alone(Manifest manifest) {
  const TrainerConfig& config = context_.config.trainer();
  if (!claim_ || !claim_->holds()) throw failure("{} does not have the run folder", host_name());
  if (writer_) writer_->wait();
  writer_.reset();
  if (checkpoints_in(config.model_dir()).contains(manifest.state().step())) return false;
  for (Learner* learner : learners_) learner->optimizer.state().go_alone();
  CheckpointWriter writer(
      context_.rank, {{config.model_dir()}, config.max_to_keep(), 0, context_.rank.host.rank()}, contents());
  start_write(writer, std::move(manifest));
  writer.wait();
  return true;
}

void ReplicatedState::start_write(CheckpointWriter& writer, Manifest manifest) {
  if (const auto& frozen = frozen_file()) *manifest.mutable_frozen() = *frozen;
  manifest.set_companions_fingerprint(fingerprint_of(without_weights_.assets));
  writer.save(std::move(manifest), [claim = claim_] {
    if (claim) claim->check();
  });
}

void ReplicatedState::check_saves() {
  if (writer_) writer_->poll();
}

void ReplicatedState::finish_saves() {
  context_.rank.activity.enter(Phase::kCheckpoint);
  on_first_rank(context_.rank.host, [&] {
    if (writer_) writer_->wait();
  });
}

}  // namespace lockstep
