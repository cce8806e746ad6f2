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
      seen_hostfile_(try_read_file(options.hostfile)),
      listed_(requested_hosts(options)),
      next_{options, listed_} {}

Placement Resizer::plan() {
  earlier_ = running_;
  placement_ = {};  // If planning throws, falls_back() must have nothing to retry.
  notes_hostfile(try_read_file(given_.hostfile));
  const auto adopted = hostfile_is_new_ ? adopt(next_.options, /*rereads_hosts=*/true) : std::nullopt;
  placement_ = adopted ? *adopted : plan_for(next_);
  running_ = {next_.options, placement_.hosts};
  left_out_ = missing_from(placement_, next_.hosts);
  hosts_asked_ = Clock::now();
  return placement_;
}

Placement Resizer::plan_for(Choice choice) const {
  Placement placement = plan_placement(choice.hosts, choice.options);
  if (!has_too_many_ranks(placement)) return placement;
  log::info("the run has work for {}, one for each virtual rank", count_of(most_ranks_, "rank"));
  choice.options.ranks = most_ranks_;
  return plan_placement(placement.hosts, choice.options);
}

bool Resizer::has_too_many_ranks(const Placement& placement) const {
  return most_ranks_ > 0 && std::ssize(placement.host_of_rank) > most_ranks_;
}

bool Resizer::has_better_plan() {
  if (hostfile_has_changed())
    return differs(adopt(next_.options, /*rereads_hosts=*/true), given_.hostfile + " has changed");
  const auto host = returned_host();
  return host && differs(adopt(next_.options, /*rereads_hosts=*/false), *host + " is back");
}

bool Resizer::accepts(int ranks) {
  if (most_ranks_ > 0 && ranks > most_ranks_) {
    log::warn("the run has work for {} (--virtual_ranks), not {}; the job goes on as it is",
              count_of(most_ranks_, "rank"), ranks);
    return false;
  }
  LaunchOptions options = given_;
  if (ranks > 0) options.ranks = ranks;
  if (ranks > 0 && options.min_ranks) options.min_ranks = std::min(ranks, *options.min_ranks);
  notes_hostfile(try_read_file(given_.hostfile));
  return differs(adopt(options, hostfile_is_new_), "as asked");
}

// The rank limit is known only once a trainer has started. A count that the user gave is theirs to correct.
bool Resizer::falls_back(bool was_resized) {
  if (!was_resized) return has_too_many_ranks(placement_) && !given_.ranks;
  log::warn("the resized job was refused, so it goes on as it was; trainrun resize tries again");
  next_ = earlier_;
  return true;
}

// Remembers the hostfile's text, and returns whether it differs from the last one.
bool Resizer::notes_hostfile(const std::optional<std::string>& text) {
  if (std::exchange(seen_hostfile_, text) == text) return false;
  hostfile_is_new_ = true;
  return true;
}

// A change counts only once two reads agree, since an editor may be half way through writing the file.
bool Resizer::hostfile_has_changed() {
  if (given_.hostfile.empty() || since(hostfile_read_) < kHostfileInterval) return false;
  hostfile_read_ = Clock::now();
  const auto text = try_read_file(given_.hostfile);
  return std::exchange(settling_hostfile_, text) == text && notes_hostfile(text);
}

// A host that is down takes long to ask. The thread is detached, so that trainrun's end does not wait for it.
std::optional<std::string> Resizer::returned_host() {
  if (!asking_.valid() && !left_out_.empty() && since(hosts_asked_) > kLostHostInterval) {
    std::packaged_task task(
        [hosts = left_out_, options = next_.options] { return first_to_answer(hosts, options); });
    asking_ = task.get_future();
    std::thread(std::move(task)).detach();
  }
  if (!asking_.valid() || asking_.wait_for(Seconds(0)) != std::future_status::ready) return std::nullopt;
  hosts_asked_ = Clock::now();
  return asking_.get();
}

// Makes `options` the next choice if they give a placement, and otherwise changes nothing.
std::optional<Placement> Resizer::adopt(const LaunchOptions& options, bool rereads_hosts) try {
  const Choice choice{options, rereads_hosts ? requested_hosts(options) : listed_};
  Placement wanted = plan_for(choice);
  if (rereads_hosts) hostfile_is_new_ = false;
  listed_ = choice.hosts;
  next_ = choice;
  left_out_ = missing_from(wanted, listed_);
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
