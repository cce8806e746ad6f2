#include "worker/device/placement.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {

Placement place_rank(std::string_view wanted, const GpuSurvey& survey, int local_rank, bool host_has_gpus) {
  if (wanted == "cpu") return {};
  if (!survey.gpus.empty()) return {.gpu = local_rank % std::ssize(survey.gpus)};
  if (wanted == "cuda") throw bad_input("--device cuda: no GPU can be used ({})", survey.why_none);
  if (!host_has_gpus) return {};
  return {.warning =
              fmt::format("this host has GPUs, but training runs on the CPU ({}); --device cpu silences this",
                          survey.why_none)};
}

void check_claims(const std::vector<Claim>& claims) {
  std::set<std::pair<std::string, std::string>> taken;
  for (std::size_t rank = 0; rank < claims.size(); ++rank) {
    const Claim& claim = claims[rank];
    if (claim.gpu.empty() != claims[0].gpu.empty()) {
      const std::size_t without = claim.gpu.empty() ? rank : 0;
      throw bad_input("rank {} on {} has no GPU, but rank {} has one; pass --device cpu to use none", without,
                      claims[without].host, rank - without);
    }
    if (claim.gpu.empty() || taken.emplace(claim.host, claim.gpu).second) continue;
    std::set<std::string> gpus;
    for (const Claim& other : claims) {
      if (other.host == claim.host) gpus.insert(other.gpu);
    }
    throw bad_input("{} has {} for {}; start one rank per GPU, or check CUDA_VISIBLE_DEVICES", claim.host,
                    count_of(std::ssize(gpus), "visible GPU"),
                    count_of(std::ranges::count(claims, claim.host, &Claim::host), "rank"));
  }
}

bool host_has_gpus() {
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

}  // namespace lockstep
