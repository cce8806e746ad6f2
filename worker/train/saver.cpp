#include "worker/train/saver.h"

#include <algorithm>

#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/frozen_file.h"
#include "worker/checkpoint/state_file.h"
#include "worker/train/provenance.h"

namespace lockstep {

Saver::Saver(const Context& context, Task& task, const ReplicatedState& state)
    : context_(context),
      task_(task),
      state_(state),
      learners_(task.learners()),
      members_(member_count(context.config)),
      without_weights_{{}, task.class_names(), task.assets(), provenance_of(context.config, task)} {}

void Saver::forget_weights(const std::optional<Checkpoint>& next) {
  writer_.reset();
  frozen_file_.reset();
  if (next && context_.rank.host.rank() == 0) loaded_frozen_file_ = next->manifest.frozen();
}

// Returns the names that model files leave to the frozen file. What differs between members stays in theirs.
std::set<std::string> Saver::left_out() const {
  std::set<std::string> names;
  if (context_.config.trainer().save_frozen()) return names;
  for (const Learner* learner : learners_) {
    for (const auto& [name, tensor] : learner->store.shared_frozen())
      names.insert(learner->store.prefix() + name);
  }
  return names;
}

const std::optional<Manifest::File>& Saver::frozen_file() {
  if (frozen_file_ || left_out().empty()) return frozen_file_;
  const NamedTensors tensors =
      state_.of_all([](const Learner& learner) { return learner.store.shared_frozen(); });
  frozen_file_ = write_frozen_file(context_.config.trainer().model_dir(), tensors, loaded_frozen_file_);
  return frozen_file_;
}

TensorFile Saver::model_file(int member, NamedTensors tensors) {
  std::erase_if(tensors,
                [names = left_out()](const NamedTensor& named) { return names.contains(named.name); });
  TensorFile file{member_file(kModelFile, member, members_), std::move(tensors)};
  if (const auto& frozen = frozen_file()) file.metadata[kFrozenKey] = frozen->name();
  return file;
}

Export Saver::export_of(Range members) {
  Export result = without_weights_;
  for (int member = members.begin; member < members.begin + members.size; ++member) {
    result.files.push_back(
        model_file(member, state_.of_all([&](const Learner& learner) { return learner.exported(member); })));
  }
  return result;
}

void Saver::write_export(int member, const fs::path& folder) { export_of({member, 1}).write(folder); }

std::vector<CheckpointWriter::GatherGroup> Saver::gather_groups() const {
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

CheckpointWriter::Contents Saver::contents() {
  CheckpointWriter::Contents contents{.exported = export_of({0, members_}), .gather_groups = gather_groups()};
  std::set<std::string> steps;
  for (const Learner* learner : learners_) {
    for (const Slot& slot : learner->store.slots())
      steps.insert(learner->store.prefix() + slot.name + ".step");
    // The frozen weights are views of one buffer, so the first stands for all.
    if (const NamedTensors frozen = learner->store.frozen(); !frozen.empty())
      contents.constant.push_back(frozen.front().tensor);
  }
  for (int member = 0; member < members_; ++member) {
    NamedTensors state = state_.optimizer_tensors(member);
    std::ranges::copy(state_.sharded_tensors(member), std::back_inserter(state));
    contents.checkpoint.push_back(model_file(member, state_.model_tensors(member)));
    contents.checkpoint.push_back({member_file(kOptimizerFile, member, members_), std::move(state), steps});
  }
  return contents;
}

void Saver::prepare_saves(const std::optional<FolderClaim>& claim) {
  claim_.emplace(RunFolder{context_.config.trainer().model_dir()},
                 broadcast_text(context_.rank.host, claim ? claim->token() : ""));
  for (Learner* learner : learners_) learner->optimizer.state().share();
}

void Saver::save(Manifest manifest) {
  if (context_.rank.host.rank() != 0) {
    for (const CheckpointWriter::GatherGroup& group : gather_groups()) group.collect();
    return;
  }
  const TrainerConfig& config = context_.config.trainer();
  const CheckpointWriter::Settings settings{
      {config.model_dir()}, config.max_to_keep(), config.checkpoint_buffer_mb() * (1 << 20)};
  if (learners_.front()->store.has_adopted()) {  // A Python module may have replaced its buffers.
    wait_for_write();
    writer_.reset();
  }
  start_write(writer_ ? *writer_ : writer_.emplace(context_.rank, settings, contents()), std::move(manifest));
}

void Saver::amend_save(const Manifest& manifest) {
  if (!writer_) return;  // Only rank 0 has a writer.
  writer_->wait();
  CheckpointStore(context_.config.trainer().model_dir()).commit(manifest, {}, /*keep=*/0);
}

bool Saver::save_alone(Manifest manifest) {
  const TrainerConfig& config = context_.config.trainer();
  if (!claim_ || !claim_->holds()) throw failure("{} does not have the run folder", host_name());
  wait_for_write();
  writer_.reset();
  if (checkpoints_in(config.model_dir()).contains(manifest.state().step())) return false;
  for (Learner* learner : learners_) learner->optimizer.state().go_alone();
  CheckpointWriter writer(
      context_.rank, {{config.model_dir()}, config.max_to_keep(), 0, context_.rank.host.rank()}, contents());
  start_write(writer, std::move(manifest));
  writer.wait();
  return true;
}

void Saver::start_write(CheckpointWriter& writer, Manifest manifest) {
  if (const auto& frozen = frozen_file()) *manifest.mutable_frozen() = *frozen;
  manifest.set_companions_fingerprint(fingerprint_of(without_weights_.assets));
  writer.save(
      std::move(manifest),
      [claim = claim_] {
        if (claim) claim->check();
      },
      state_file_of(task_.statefuls()));
}

void Saver::check_saves() {
  if (writer_) writer_->poll();
}

void Saver::finish_saves() {
  context_.rank.activity.enter(Phase::kCheckpoint);
  on_first_rank(context_.rank.host, [&] { wait_for_write(); });
}

void Saver::wait_for_write() {
  if (writer_) writer_->wait();
}

}  // namespace lockstep
