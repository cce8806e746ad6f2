#include "worker/rank/endpoint.h"

#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/alarm.h"
#include "base/files.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/events.h"
#include "proto/json.h"
#include "worker/rank/readings.h"

namespace lockstep {
namespace {

constexpr double kMaxProfileSeconds = 60;
constexpr Seconds kAnnouncementTime{0.3};
constexpr Seconds kPollInterval{0.02};
constexpr Seconds kPortPatience{2};  // In a restart, the port's last owner may still be exiting.

std::optional<int> number_in(const http::Request& request, const std::string& name) {
  const auto given = request.query.find(name);
  return given == request.query.end() ? std::nullopt : parse_number<int>(given->second);
}

std::string new_token() {
  std::array<unsigned char, 32> bytes{};
  if (RAND_bytes(bytes.data(), bytes.size()) != 1) throw failure("cannot draw the job's token");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

// Returns loopback for a job on one host. Otherwise it returns the first address that no other host has too,
// which rules out the bridges that container runtimes put on every host.
std::string local_address(Communicator& host, const std::string& interface) {
  std::vector<std::string> candidates;
  for (const Interface& entry : network_interfaces()) {
    if (!entry.loopback && (interface.empty() || entry.name == interface))
      candidates.push_back(entry.address);
  }
  const std::string local = fmt::format("{} {} ", host_name(), fmt::join(candidates, " "));
  const auto all = gather_texts(host, local);
  if (std::ranges::count(all, local) == host.size()) return "127.0.0.1";
  const auto unique = std::ranges::find_if(candidates, [&](const std::string& address) {
    return std::ranges::none_of(all, [&](const std::string& other) {
      return other != local && other.find(" " + address + " ") != std::string::npos;
    });
  });
  if (unique != candidates.end()) return *unique;
  return candidates.empty() ? "127.0.0.1" : candidates.front();
}

}  // namespace

Endpoint::Endpoint(const EndpointSettings& settings, Communicator& host, int local_rank,
                   const std::string& device, Activity& activity, Requests& requests)
    : rank_(host.rank()),
      activity_(activity),
      requests_(requests),
      server_([this](const http::Request& request) { return serve(request); }) {
  job_.token = broadcast_text(host, rank_ == 0 ? new_token() : "");
  const std::string address = local_address(host, settings.network_interface);
  Cluster::Rank local;
  together(host, [&] {
    local.set_address(fmt::format("{}:{}", address, bind(settings, address, local_rank)));
    server_.start();
  });
  local.set_rank(rank_);
  local.set_host(host_name());
  local.set_local_rank(local_rank);
  local.set_pid(::getpid());
  local.set_device(device);
  for (const std::string& text : gather_texts(host, to_json(local)))
    from_json(text, *job_.cluster.add_ranks());
}

int Endpoint::bind(const EndpointSettings& settings, const std::string& address, int local_rank) {
  const bool chosen = settings.base_port > 0;
  const int wanted = (chosen ? settings.base_port : kDefaultBasePort) + local_rank;
  const auto try_wanted = [&] { return wanted <= 65535 ? server_.bind(address, wanted) : std::nullopt; };
  auto port = try_wanted();
  for (const auto began = Clock::now(); !port && chosen && since(began) < kPortPatience;
       port = try_wanted()) {
    std::this_thread::sleep_for(kPortPatience / 100);
  }
  if (!port && !chosen) port = server_.bind(address, 0);
  if (!port)
    throw bad_input("cannot listen on port {} of {}: it is taken or not allowed; choose another --base-port",
                    wanted, address);
  return *port;
}

void Endpoint::publish(const RunFolder& folder) const {
  write_atomically(folder.token(), job_.token + "\n", 0600);
  write_atomically(folder.cluster(), to_json(job_.cluster));
}

void Endpoint::announce_failure(std::optional<int> saver) const {
  http::Request request{"POST", "/failed"};
  if (saver) request.query["saver"] = std::to_string(*saver);
  job_.ask_all(request, kAnnouncementTime);
}

std::optional<int> Endpoint::fatal_signal(int rank) const {
  return rank == killed_rank_ ? std::optional<int>(fatal_signal_) : std::nullopt;
}

http::Response Endpoint::serve(const http::Request& request) {
  const std::string route = request.method + " " + request.path;
  if (route == "GET /health") return {200, "ok\n", "text/plain"};
  if (request.token.size() != job_.token.size() ||
      CRYPTO_memcmp(request.token.data(), job_.token.data(), job_.token.size()) != 0) {
    return {401, "this needs the job's token\n", "text/plain"};
  }
  if (route == "GET /status") return {200, to_json(status_of(activity_, rank_))};
  if (route == "GET /metrics")
    return {200, prometheus_text(status_of(activity_, rank_)), "text/plain; version=0.0.4"};
  if (route == "POST /profile") return profile(request);
  if (route == "POST /resize") return resize(request);
  if (route == "POST /checkpoint") {
    requests_.ask_to_save();
  } else if (route == "POST /stop") {
    tell_launcher(LauncherEvent::STOP_WANTED);
    requests_.ask_to_stop();
  } else if (route == "POST /failed") {
    if (const auto saver = number_in(request, "saver"); saver >= 0 && saver < job_.cluster.ranks_size())
      saver_ = saver;
    failure_announced_ = true;
  } else if (route == "POST /killed") {
    fatal_signal_ = number_in(request, "signal").value_or(0);
    killed_rank_ = number_in(request, "rank").value_or(-1);
    requests_.rescue().suspect_loss();
  } else {
    return {404, "no such route\n", "text/plain"};
  }
  return {200, "{}\n"};
}

http::Response Endpoint::profile(const http::Request& request) {
  const auto given = request.query.find("seconds");
  const double seconds = given == request.query.end() ? 1 : parse_number<double>(given->second).value_or(0);
  const bool in_range = seconds > 0 && seconds <= kMaxProfileSeconds;
  if (!in_range)
    return {400, fmt::format("seconds must be above 0 and at most {}\n", kMaxProfileSeconds), "text/plain"};
  if (profiling_.exchange(true)) return {409, "a capture is already running\n", "text/plain"};
  const Activity::Trace trace(activity_, request.query.contains("operators"));
  sleep_unless_stopped(closing_.get_token(), Seconds(seconds));
  profiling_ = false;
  return {200, "[" + trace.events(rank_) + "]"};
}

http::Response Endpoint::resize(const http::Request& request) {
  const auto answer = [](std::string_view word) {
    return http::Response{200, std::string(word), "text/plain"};
  };
  const int ranks = number_in(request, "ranks").value_or(0);
  if (ranks < 1 && request.query.contains("ranks")) return {400, "ranks must be 1 or more\n", "text/plain"};
  if (!environment_value(kEventsVariable)) return answer(kResizeUnsupervised);
  Requests::take_refusal_signal();
  tell_launcher(LauncherEvent::RESIZE_WANTED, ranks);
  for (const auto began = Clock::now(); since(began) < kResizeTime && !Requests::take_refusal_signal();) {
    const bool closing = !sleep_unless_stopped(closing_.get_token(), kPollInterval);
    if (closing || requests_.stop_wanted()) return answer(kResizeAccepted);
  }
  return answer(kResizeDeclined);
}

}  // namespace lockstep
