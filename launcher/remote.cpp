#include "launcher/remote.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>

#include "base/text.h"
#include "launcher/process.h"
#include "launcher/slurm.h"

namespace lockstep {
namespace {

constexpr Seconds kHostPatience{15};

Command command_on(const Host& host, const LaunchOptions& options, const std::string& script) {
  if (is_local(host.name)) return {"sh", "-c", script};
  if (options.uses_allocation()) {
    Command command = srun_on(host);
    command.insert(command.end(), {"sh", "-c", script});
    return command;
  }
  // Open MPI's agent is a list of alternatives, as in its default "ssh : rsh".
  const std::string agent = options.ssh_agent.substr(0, options.ssh_agent.find(" : "));
  Command command = split((agent.empty() ? "ssh" : agent) + " " + options.ssh_arguments, " ");
  if (fs::path(command.front()).filename() == "ssh") command.emplace_back("-oBatchMode=yes");
  if (host.port) command.insert(command.end(), {"-p", std::to_string(*host.port)});
  command.push_back(host.user.empty() ? host.name : host.user + "@" + host.name);
  command.push_back(shell_quoted({"sh", "-c", script}));  // The login shell may be of any kind.
  return command;
}

Reply ask(const Command& command) {
  const Outcome outcome = run_briefly(command, kHostPatience);
  const auto lines = split(outcome.output, "\n");
  Reply reply{.last_line = lines.empty() ? "" : lines.back()};  // Banners and warnings come first.
  if (!outcome.exit_code) {
    reply.failure = fmt::format("no answer within {:g} s", kHostPatience.count());
  } else if (*outcome.exit_code != 0) {
    reply.failure =
        lines.empty() ? fmt::format("{} exited with {}", command.front(), *outcome.exit_code) : lines.back();
  }
  return reply;
}

}  // namespace

std::vector<Reply> run_on_hosts(const Hosts& hosts, const LaunchOptions& options, const std::string& script) {
  std::vector<std::future<Reply>> pending;
  for (const Host& host : hosts)
    pending.push_back(std::async(std::launch::async, ask, command_on(host, options, script)));
  std::vector<Reply> replies(pending.size());
  std::ranges::transform(pending, replies.begin(), &std::future<Reply>::get);
  return replies;
}

// The script prints physical cores (mpirun's slots), sockets, GPUs, CUDA_VISIBLE_DEVICES and interfaces.
std::string hardware_script() {
  return R"(echo $(cat /sys/devices/system/cpu/cpu*/topology/thread_siblings_list 2>/dev/null | sort -u | wc -l) )"
         R"($(cat /sys/devices/system/cpu/cpu*/topology/physical_package_id 2>/dev/null | sort -u | wc -l) )"
         R"($(nvidia-smi -L 2>/dev/null | grep -c ^GPU) "=${CUDA_VISIBLE_DEVICES-all}" )"
         R"sh($(ip -o -4 addr show up scope global 2>/dev/null | awk '{print $2 "=" $4}'))sh";
}

Hardware parse_hardware(const std::string& line) {
  auto words = split(line, " ");
  if (words.size() < 4) words.resize(4, "=all");
  Hardware hardware{.cores = std::max(1, parse_number<int>(words[0]).value_or(1)),
                    .sockets = std::max(1, parse_number<int>(words[1]).value_or(1)),
                    .gpus = parse_number<int>(words[2]).value_or(0),
                    .interfaces = {words.begin() + 4, words.end()}};
  if (words[3] != "=all") {
    const auto visible = split(words[3].substr(1), ",");
    const auto end =
        std::ranges::find_if(visible, [](const std::string& entry) { return entry.starts_with('-'); });
    hardware.gpus = std::min(hardware.gpus, static_cast<int>(end - visible.begin()));
  }
  return hardware;
}

}  // namespace lockstep
