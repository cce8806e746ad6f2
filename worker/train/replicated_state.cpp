#include "worker/train/replicated_state.h"

#include <algorithm>

#include "base/checksum.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/tensor_files.h"
#include "worker/train/first_weights.h"
#include "worker/train/provenance.h"

namespace lockstep {

ReplicatedState::ReplicatedState(const Context& context, Task& task)
    : context_(context),
      learners_(task.learners()),
      members_(member_count(context.config)),
      without_weights_{{}, task.class_names(), task.companions(), provenance_of(context.config, task)} {}

NamedTensors ReplicatedState::of_all(const std::function<NamedTensors(const Learner&)>& tensors) const {
  NamedTensors all;
  for (const Learner* learner : learners_) {
    for (const auto& [name, tensor] : tensors(*learner))
      all.push_back({learner->replica.prefix() + name, tensor});
  }
  return all;
}

NamedTensors ReplicatedState::model_tensors(int member) const {
  return of_all([&](const Learner& learner) { return learner.replica.state_dict(member); });
}

NamedTensors ReplicatedState::optimizer_tensors(int member) const {
  return of_all([&](const Learner& learner) {
    NamedTensors tensors = learner.optimizer.tensors(member);
    std::ranges::copy(learner.replica.extra_state(member), std::back_inserter(tensors));
    return tensors;
  });
}

TensorFile ReplicatedState::exported(int member) const {
  return {member_file(kModelFile, member, members_),
          of_all([&](const Learner& learner) { return learner.replica.exported(member); })};
}

Export ReplicatedState::export_of(int member) const {
  Export result = without_weights_;
  for (NamedTensor& named : result.files.emplace_back(exported(member)).tensors)
    named.tensor = named.tensor.cpu();
  return result;
}

CheckpointWriter::Contents ReplicatedState::contents() const {
  CheckpointWriter::Contents contents{.exported = without_weights_};
  std::set<std::string> steps;
  for (const Learner* learner : learners_) {
    for (const Slot& slot : learner->replica.slots())
      steps.insert(learner->replica.prefix() + slot.name + ".step");
  }
  for (int member = 0; member < members_; ++member) {
    contents.checkpoint.push_back({member_file(kModelFile, member, members_), model_tensors(member)});
    contents.checkpoint.push_back(
        {member_file(kOptimizerFile, member, members_), optimizer_tensors(member), steps});
    contents.exported.files.push_back(exported(member));
  }
  for (const Learner* learner : learners_)
    std::ranges::copy(learner->optimizer.snapshots(), std::back_inserter(contents.snapshots));
  return contents;
}

void ReplicatedState::read_checkpoint(const Checkpoint& checkpoint) {
  const auto read_files = [&](std::string_view solo_name, auto targets, bool exactly) {
    for (int member = 0; member < members_; ++member) {
      const std::string name = member_file(solo_name, member, members_);
      const auto file = checkpoint.files.find(name);
      if (file == checkpoint.files.end()) throw bad_input("{} has no {}", checkpoint.folder.string(), name);
      const std::string source = (checkpoint.folder / name).string();
      load_tensors(arrays_in({file->second}, source), source, (this->*targets)(member), {exactly});
    }
  };
  if (context_.imported != nullptr) initialise();  // its constants are in no checkpoint
  read_files(kModelFile, &ReplicatedState::model_tensors, true);
  for (Learner* learner : learners_) learner->replica.restart_average();
  // An allowed change, of the optimizer say, may need state that was never stored. That starts at zero.
  read_files(kOptimizerFile, &ReplicatedState::optimizer_tensors,
             context_.mode().reads_training_data && context_.config.trainer().allow_change().empty());
}

void ReplicatedState::read_first_weights() {
  initialise();
  if (const TaskConfig& task = context_.config.task(); !task.init_checkpoint().empty()) {
    const fs::path path = weights_file_at(task.init_checkpoint());
    const Signature* model = context_.signature();
    const Arrays arrays =
        renamed_for(model_tensors(0), model != nullptr ? model->checkpoint_names : CheckpointNames(),
                    without_wrappers(read_weights(path), path.string(), model_tensors(0)));
    const Match match{true,
                      {task.init_exclude().begin(), task.init_exclude().end()},
                      "; --init_exclude leaves tensors out"};
    for (int member = 0; member < members_; ++member)
      load_tensors(arrays, path.string(), model_tensors(member), match);
  }
  for (Learner* learner : learners_) learner->replica.restart_average();
}

void ReplicatedState::initialise() {
  const TrainerConfig& config = context_.config.trainer();
  for (int member = 0; member < members_; ++member) {
    const std::int64_t seed =
        config.init_seed().empty() ? config.seed() : member_value(config.init_seed(), member);
    for (Learner* learner : learners_) learner->replica.initialise(member, seed);
  }
}

void ReplicatedState::load(const std::optional<Checkpoint>& checkpoint) {
  context_.activity.enter(Phase::kCheckpoint);
  for (Learner* learner : learners_) learner->optimizer.reset();
  on_first_rank(context_.host, [&] { checkpoint ? read_checkpoint(*checkpoint) : read_first_weights(); });
  for (Learner* learner : learners_) {
    for (const at::Tensor& buffer : learner->replica.flat_buffers())
      context_.peers.broadcast(buffer_of(buffer), 0, context_.device.stream());
    learner->optimizer.distribute();
  }
  context_.peers.wait(context_.device.stream());
  context_.synchronize();
}

void ReplicatedState::verify(std::int64_t step) {
  if (context_.host.size() == 1) return;
  context_.synchronize();
  Checksum checksum;
  for (const Learner* learner : learners_) {
    for (const at::Tensor& buffer : learner->replica.flat_buffers()) checksum.add(bytes_of(buffer.cpu()));
  }
  if (const auto odd = odd_one_out(context_.host, checksum.hex())) {
    throw AgreedError(
        ExitCode::kFailed,
        fmt::format(
            "rank {} on {}, step {}: its replica has drifted from that of rank {} (checksum {}, not {}); "
            "nothing was saved since the last check",
            odd->rank, odd->host, step, odd->usual_rank, odd->text, odd->usual_text));
  }
}

void ReplicatedState::save(Manifest manifest) {
  if (writer_) writer_->wait();  // it may be reading the snapshots
  for (Learner* learner : learners_) learner->optimizer.collect();
  if (context_.host.rank() != 0) return;
  const TrainerConfig& config = context_.config.trainer();
  if (!writer_)
    writer_.emplace(context_.rank(), RunFolder{config.model_dir()}, config.max_to_keep(), contents());
  manifest.set_companions_fingerprint(fingerprint_of(without_weights_.assets));
  writer_->save(std::move(manifest), [claim = claim_] {
    if (claim) claim->check();
  });
}

void ReplicatedState::check_saves() {
  if (writer_) writer_->poll();
}

void ReplicatedState::finish_saves() {
  context_.activity.enter(Phase::kCheckpoint);
  on_first_rank(context_.host, [&] {
    if (writer_) writer_->wait();
  });
}

}  // namespace lockstep
