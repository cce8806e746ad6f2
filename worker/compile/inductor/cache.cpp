#include "worker/compile/inductor/cache.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/headeronly/version.h>

#include <algorithm>

#include "base/checksum.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"

namespace lockstep::inductor {
namespace {

constexpr int kRequestFormat = 1;

// Inductor compiles with -march=native, and hosts that differ may share a home folder.
std::string instruction_sets() {
  for (const std::string& line : split(read_file("/proc/cpuinfo"), "\n")) {
    if (line.starts_with("flags")) return Checksum().add(line).hex();
  }
  return "";
}

}  // namespace

Cache::Cache(Settings settings, at::Device device, bool deterministic)
    : settings_(std::move(settings)),
      device_(device),
      platform_{{"format", kRequestFormat},      {"lockstep", version()},
                {"torch", TORCH_VERSION},        {"processor", instruction_sets()},
                {"gpu", settings_.gpu},          {"threads", device.is_cpu() ? at::get_num_threads() : 1},
                {"deterministic", deterministic}} {}

void Cache::fill(const std::function<void()>& forward) {
  {
    is_filling_ = true;
    const auto end = c10::make_scope_exit([this] { is_filling_ = false; });
    forward();
  }
  run_compilers(std::exchange(missing_, {}), settings_, device_);
}

std::shared_ptr<const Library> Cache::load(const std::string& name, const nlohmann::json& block,
                                           const CallForm& form, int variant) {
  const at::DeviceType type = device_.type();
  nlohmann::json request = platform_;
  request["block"] = block;
  request["arguments"] = form.arguments;
  request["cudnn_attention"] = at::globalContext().userEnabledCuDNNSDP();
  request["autocast"] =
      at::autocast::is_autocast_enabled(type) ? c10::toString(at::autocast::get_autocast_dtype(type)) : "";
  const fs::path folder =
      settings_.cache / fmt::format("{}-{}", Checksum().add(dump_json(request)).hex(), variant);
  if (const auto found = loaded_.find(folder); found != loaded_.end()) return found->second;

  if (const CompilerTask job{name, request, form.sizes, folder}; !job.is_done()) {
    if (is_filling_) {
      if (std::ranges::count(missing_, folder, &CompilerTask::folder) == 0) missing_.push_back(job);
      return nullptr;
    }
    run_compilers({job}, settings_, device_);
  }
  const auto library = std::make_shared<const Library>(folder, device_);
  if (!library->refusal().empty())
    note_interpreted(
        fmt::format("{} and any like it: {} (see {})", name, library->refusal(), folder.string()));
  return loaded_[folder] = library;
}

void Cache::note_interpreted(const std::string& what) {
  if (noted_.insert(what).second) log::info("--compile leaves to the interpreter {}", what);
}

}  // namespace lockstep::inductor
