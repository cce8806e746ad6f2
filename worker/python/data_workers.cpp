#include "worker/python/data_workers.h"

#include <ATen/ops/empty.h>

#include "base/json.h"

namespace lockstep {
namespace {

constexpr Seconds kReplyPoll{0.05};

}  // namespace

DataWorkers::DataWorkers(const DataProcesses::Options& options, Heartbeat& heartbeat)
    : heartbeat_(heartbeat), processes_(options) {
  for (int worker = 0; worker < options.workers; ++worker)
    threads_.emplace_back([this](const std::stop_token& stop) { pass_requests_on(stop); });
}

void DataWorkers::submit(const std::string& json) {
  const std::scoped_lock lock(mutex_);
  replies_.push_back(requests_.emplace_back([this, json] { return ask(json); }).get_future());
  submitted_.notify_one();
}

void DataWorkers::pass_requests_on(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (submitted_.wait(lock, stop, [this] { return !requests_.empty(); }) && !stop.stop_requested()) {
    std::packaged_task<at::Tensor()> request = std::move(requests_.front());
    requests_.pop_front();
    lock.unlock();
    request();
    lock.lock();
  }
}

at::Tensor DataWorkers::ask(const std::string& json) {
  at::Tensor bytes;
  const auto wanted = [&](const nlohmann::json& reply) {
    bytes = at::empty({reply.at("bytes").get<std::int64_t>()}, at::kByte);
    return std::vector{std::span(static_cast<std::byte*>(bytes.data_ptr()), bytes.nbytes())};
  };
  processes_.ask(parse_json(json, "a request for data"), {.wanted = wanted});
  return bytes;
}

bool DataWorkers::has_reply(Seconds patience) const {
  return replies_.front().wait_for(patience) == std::future_status::ready;
}

// The data processes have their own deadline for each sample, so the wait counts as progress.
at::Tensor DataWorkers::take() {
  while (!has_reply(kReplyPoll)) {
    heartbeat_.beat();
    heartbeat_.check_interrupt();
  }
  std::future<at::Tensor> reply = std::move(replies_.front());
  replies_.pop_front();
  return reply.get();
}

}  // namespace lockstep
