// The one thing that a kernel does on the double: the optimizer's verdict says whether the collectives were
// aborted. As on a GPU, the flag is read when the collectives before the kernel have ended, and not at
// launch.

#include <deque>

#include "double.h"
#include "worker/kernels/update.h"

namespace cuda_double {
namespace {

struct Decision {
  lockstep::CheckStepArgs job;
  std::size_t collectives;                     // that were started before it
  lockstep::StepStatus* downloaded = nullptr;  // on the host
};

std::deque<Decision> waiting;  // oldest first

}  // namespace

std::function<void()> effect_of(std::string_view kernel, void** arguments) {
  if (kernel.find("decide_kernel") == std::string_view::npos) return {};
  const auto job = *static_cast<const lockstep::CheckStepArgs*>(arguments[0]);
  if (job.aborted == nullptr) return {};
  return [job] { waiting.push_back({job, collectives_started()}); };
}

void note_download(void* to, const void* from) {
  for (Decision& decision : waiting) {
    if (decision.job.status == from && decision.downloaded == nullptr)
      decision.downloaded = static_cast<lockstep::StepStatus*>(to);
  }
}

void reach_statuses(std::size_t finished) {
  for (; !waiting.empty() && waiting.front().downloaded != nullptr && waiting.front().collectives <= finished;
       waiting.pop_front()) {
    const auto& [job, collectives, downloaded] = waiting.front();
    for (int member = 0; member < job.members; ++member) downloaded[member].aborted = *job.aborted;
    log(*job.aborted ? "verdict aborted" : "verdict applied");
  }
}

}  // namespace cuda_double
