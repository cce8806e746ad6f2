#include "worker/python/data_workers.h"

#include <ATen/ops/empty.h>

#include "base/json.h"

namespace lockstep {
namespace {

constexpr Seconds kReplyPoll{0.05};

}  // namespace

void DataWorkers::submit(const std::string& json) {
  replies_.push_back(std::async(std::launch::async, [this, json] {
    at::Tensor bytes;
    const auto wanted = [&](const nlohmann::json& reply) {
      bytes = at::empty({reply.at("bytes").get<std::int64_t>()}, at::kByte);
      return std::vector{std::span(static_cast<std::byte*>(bytes.data_ptr()), bytes.nbytes())};
    };
    processes_.ask(parse_json(json, "a request for data"), {.wanted = wanted});
    return bytes;
  }));
}

// The data processes have their own deadline for each sample, so the wait counts as progress.
at::Tensor DataWorkers::take() {
  while (replies_.front().wait_for(kReplyPoll) != std::future_status::ready) {
    heartbeat_.beat();
    heartbeat_.check_interrupt();
  }
  std::future<at::Tensor> reply = std::move(replies_.front());
  replies_.pop_front();
  return reply.get();
}

}  // namespace lockstep
