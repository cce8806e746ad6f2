#include "worker/rank/warnings.h"

#include "base/log.h"

namespace lockstep {

void TorchWarnings::process(const c10::Warning& warning) {
  // cuDNN asks for flatten_parameters(), which users can't act on: the weights are views of our flat buffer.
  if (warning.msg().starts_with("RNN module weights are not part of single contiguous chunk")) return;
  if (logged_.insert(warning.msg()).second) log::warn("LibTorch: {}", warning.msg());
}

}  // namespace lockstep
