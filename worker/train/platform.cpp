#include "worker/train/platform.h"

#include <ATen/Version.h>
#include <fmt/ranges.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <set>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "proto/schema.h"
#include "worker/device/cuda.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

constexpr std::string_view kBetweenKinds = " beside ";

// These keys identify x86 and Arm processors. The brand name would tell apart ones that compute alike.
constexpr std::array<std::string_view, 5> kProcessorKeys{"vendor_id", "cpu family", "model",
                                                         "CPU implementer", "CPU part"};

// A resume may change these settings, and they change the rounding.
constexpr std::array kRoundingSettings{"batch_size",      "accumulation_steps",
                                       "group_by_length", "own_kernels",
                                       "compile",         "channels_last",
                                       "fusion",          "unfused",
                                       "recompute",       "tf32"};

std::string kind_of_processor() {
  const std::string info = try_read_file("/proc/cpuinfo").value_or("");
  std::vector<std::string> words;
  for (const std::string& line : split(info.substr(0, info.find("\n\n")), "\n")) {
    const std::vector<std::string> sides = split(line, ":");
    if (sides.size() == 2 && std::ranges::count(kProcessorKeys, trim(sides[0])) > 0)
      words.emplace_back(trim(sides[1]));
  }
  return fmt::format("{} with {}", fmt::join(words, "-"), at::get_cpu_capability());
}

Platform local_platform(const Device& device) {
  Platform platform{{"Lockstep", std::string(version())}, {"LibTorch", TORCH_VERSION}};
  if (device.is_gpu()) {
    platform["processor"] = survey_gpus().gpus.at(device.where().index()).name;
  } else {
    platform["processor"] = kind_of_processor();
    platform["MKL"] = at::get_mkl_version();
    platform["oneDNN"] = at::get_mkldnn_version();
  }
  return platform;
}

}  // namespace

Platform platform_of_job(const Context& context) {
  std::string local;
  for (const auto& [name, value] : local_platform(context.rank.device))
    local += fmt::format("{}={}\n", name, value);
  std::set<std::string> lines;
  for (const std::string& text : gather_texts(context.rank.host, local))
    std::ranges::copy(split(text, "\n"), std::inserter(lines, lines.end()));
  Platform platform;
  for (const std::string& line : lines) {
    std::string& kinds = platform[line.substr(0, line.find('='))];
    kinds.append(kinds.empty() ? "" : kBetweenKinds).append(line, line.find('=') + 1);
  }
  return platform;
}

void warn_of_other_bits(const Config& config, const Platform& platform,
                        const std::optional<Manifest>& stored) {
  const bool is_virtual = config.trainer().virtual_ranks() > 0;
  std::vector<std::string> reasons;
  const auto compare = [&](std::string_view name, const std::string& now, const std::string& before) {
    if (now != before) reasons.push_back(fmt::format("{} is {} but was {}", name, now, before));
  };
  for (const auto& [name, kinds] : platform) {
    if (is_virtual && kinds.find(kBetweenKinds) != std::string::npos)
      reasons.push_back(fmt::format("the ranks differ in their {}, which is {}", name, kinds));
    if (stored && stored->platform().contains(name)) compare(name, kinds, stored->platform().at(name));
  }
  if (stored && is_virtual) {
    const Config before = stored_config(*stored);
    for (const char* name : kRoundingSettings)
      compare(name, find_setting(name).text(config), find_setting(name).text(before));
  }
  if (!reasons.empty()) log::warn("the run goes on, but its bits may differ: {}", fmt::join(reasons, "; "));
}

}  // namespace lockstep
