#include "worker/rank/differing.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/checksum.h"
#include "collectives/exchange.h"

namespace lockstep {

void broadcast_where_different(const Rank& rank, const Tensors& tensors) {
  if (rank.host.size() == 1 || tensors.empty()) return;
  Checksum shapes;
  std::string digests;
  for (const at::Tensor& tensor : tensors) {
    shapes.add(fmt::format("{}{}", tensor.sizes(), tensor.dtype().name()));
    Checksum checksum;
    stream_bytes(tensor, [&](std::string_view bytes) { checksum.add(bytes); });
    digests += checksum.hex();
    rank.activity.heartbeat().beat();
  }
  if (const auto odd = odd_one_out(rank.host, shapes.hex())) {
    throw AgreedError(ExitCode::kBadInput,
                      fmt::format("rank {} on {} has a module with other tensors than rank {} has", odd->rank,
                                  odd->host, odd->usual_rank));
  }
  const std::vector<std::string> all = gather_texts(rank.host, digests);
  const std::size_t width = digests.size() / tensors.size();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto digest_in = [&](const std::string& text) { return text.substr(i * width, width); };
    if (std::ranges::count(all, digest_in(digests), digest_in) == rank.host.size()) continue;
    const at::Tensor values = tensors[i].to(rank.device.where(), tensors[i].scalar_type()).contiguous();
    rank.broadcast(values);
    tensors[i].copy_(values);
  }
}

}  // namespace lockstep
