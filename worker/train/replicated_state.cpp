#include "worker/train/replicated_state.h"

#include <algorithm>

#include "base/checksum.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/state_file.h"

namespace lockstep {

ReplicatedState::ReplicatedState(const Context& context, Task& task)
    : context_(context),
      task_(task),
      learners_(task.learners()),
      members_(member_count(context.config)),
      first_state_file_(state_file_of(task.statefuls())) {}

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

NamedTensors ReplicatedState::optimizer_tensors(int member) const {
  return of_all([&](const Learner& learner) {
    NamedTensors tensors = learner.optimizer.tensors(member);
    std::ranges::copy(learner.extra_state(member), std::back_inserter(tensors));
    return tensors;
  });
}

NamedTensors ReplicatedState::sharded_tensors(int member) const {
  return of_all([&](const Learner& learner) {
    NamedTensors tensors;
    for (std::size_t kind = 0; kind < learner.optimizer.sharded_kinds(); ++kind)
      std::ranges::copy(learner.optimizer.sharded_tensors(kind, member), std::back_inserter(tensors));
    return tensors;
  });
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
    for (int member = 0; member < members_; ++member) {
      for (const ExternalTensor& entry : learner->store.external(member)) {
        if (!entry.is_frozen) stream_bytes(entry.tensor, add);
      }
    }
  }
  frozen_verified_ = true;
  for (const auto& [name, stateful] : task_.statefuls()) {
    if (!stateful->is_replicated()) continue;
    if (const auto odd =
            odd_one_out(context_.rank.host, Checksum().add(state_file_of({{name, stateful}})).hex())) {
      throw AgreedError(
          ExitCode::kFailed,
          fmt::format("rank {} on {}, step {}: its state of '{}' differs from that of rank {}, but a "
                      "checkpoint holds one for all ranks; nothing was saved since the last check",
                      odd->rank, odd->host, step, name, odd->usual_rank));
    }
  }
  if (const auto odd = odd_one_out(context_.rank.host, checksum.hex())) {
    throw AgreedError(
        ExitCode::kFailed,
        fmt::format(
            "rank {} on {}, step {}: its replica has drifted from that of rank {} (checksum {}, not {}); "
            "nothing was saved since the last check",
            odd->rank, odd->host, step, odd->usual_rank, odd->text, odd->usual_text));
  }
}

}  // namespace lockstep
