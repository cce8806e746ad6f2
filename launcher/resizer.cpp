#include "launcher/resizer.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "launcher/plan.h"

namespace lockstep {
namespace {

constexpr Seconds kHostfileInterval{0.5};
constexpr Seconds kLostHostInterval{5};

Hosts missing_from(const Placement& placement, Hosts hosts) {
  std::erase_if(hosts, [&](const Host& host) {
    return std::ranges::count(placement.hosts, host.name, &Host::name) > 0;
  });
  return hosts;
}

std::optional<std::string> first_to_answer(const Hosts& hosts, const LaunchOptions& options) {
  const std::vector<Reply> replies = run_on_hosts(hosts, options, "true");
  const auto good = std::ranges::find(replies, "", &Reply::failure);
  return good == replies.end() ? std::nullopt : std::optional(hosts[good - replies.begin()].name);
}

}  // namespace

Resizer::Resizer(const LaunchOptions& options)
    : given_(options),
      options_(options),
      seen_hostfile_(try_read_file(options.hostfile)),
      hosts_(requested_hosts(options)) {}

Placement Resizer::plan() {
  if (const auto text = try_read_file(options_.hostfile); std::exchange(seen_hostfile_, text) != text)
    adopt(options_, /*rereads_hosts=*/true);
  placement_ = plan_for(hosts_, options_);
  left_out_ = missing_from(placement_, hosts_);
  hosts_asked_ = Clock::now();
  return placement_;
}

Placement Resizer::plan_for(const Hosts& hosts, LaunchOptions options) const {
  Placement placement = plan_placement(hosts, options);
  if (most_ranks_ == 0 || std::ssize(placement.host_of_rank) <= most_ranks_) return placement;
  log::info("the run has work for {}, one for each virtual rank", count_of(most_ranks_, "rank"));
  options.ranks = most_ranks_;
  return plan_placement(placement.hosts, options);
}

bool Resizer::has_better_plan() {
  if (hostfile_has_changed())
    return differs(adopt(options_, /*rereads_hosts=*/true), options_.hostfile + " has changed");
  const auto host = returned_host();
  return host && differs(adopt(options_, /*rereads_hosts=*/false), *host + " is back");
}

bool Resizer::accepts(int ranks) {
  LaunchOptions options = given_;
  if (ranks > 0) options.ranks = ranks;
  if (ranks > 0 && options.min_ranks) options.min_ranks = std::min(ranks, *options.min_ranks);
  return differs(adopt(options, /*rereads_hosts=*/false), "as asked");
}

// Only a text that has stood for two readings, since an editor may be half way through writing it.
bool Resizer::hostfile_has_changed() {
  if (options_.hostfile.empty() || since(hostfile_read_) < kHostfileInterval) return false;
  hostfile_read_ = Clock::now();
  const auto text = try_read_file(options_.hostfile);
  return std::exchange(settling_hostfile_, text) == text && std::exchange(seen_hostfile_, text) != text;
}

// A host that is down takes long to ask. The thread is detached, so that trainrun's end does not wait for it.
std::optional<std::string> Resizer::returned_host() {
  if (!asking_.valid() && !left_out_.empty() && since(hosts_asked_) > kLostHostInterval) {
    std::packaged_task task(
        [hosts = left_out_, options = options_] { return first_to_answer(hosts, options); });
    asking_ = task.get_future();
    std::thread(std::move(task)).detach();
  }
  if (!asking_.valid() || asking_.wait_for(Seconds(0)) != std::future_status::ready) return std::nullopt;
  hosts_asked_ = Clock::now();
  return asking_.get();
}

// Changes nothing unless they give a placement.
std::optional<Placement> Resizer::adopt(const LaunchOptions& options, bool rereads_hosts) try {
  const Hosts hosts = rereads_hosts ? requested_hosts(options) : hosts_;
  Placement wanted = plan_for(hosts, options);
  options_ = options;
  hosts_ = hosts;
  left_out_ = missing_from(wanted, hosts);
  return wanted;
} catch (const Error& error) {
  log::warn("{}; the job goes on as it is", error.what());
  return std::nullopt;
}

bool Resizer::differs(const std::optional<Placement>& wanted, std::string_view reason) const {
  if (!wanted || wanted->host_names() == placement_.host_names()) return false;
  log::info("{}: going from {} to {} at the next step", reason, placement_.host_of_rank.size(),
            count_of(std::ssize(wanted->host_of_rank), "rank"));
  return true;
}

}  // namespace lockstep
