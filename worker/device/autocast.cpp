#include "worker/device/autocast.h"

#include <ATen/autocast_mode.h>

namespace lockstep {

Autocast::Autocast(c10::DeviceType device, std::string_view dtype) : device_(device) {
  if (dtype == "none") return;
  // A cached cast of a weight would outlive the update, and can't be captured in a CUDA graph.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_dtype(device, dtype == "float16" ? at::kHalf : at::kBFloat16);
  at::autocast::set_autocast_enabled(device, true);
}

Autocast::~Autocast() { at::autocast::set_autocast_enabled(device_, false); }

}  // namespace lockstep
