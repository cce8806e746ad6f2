#include "launcher/options.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <functional>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "launcher/slurm.h"

namespace lockstep {
namespace {

constexpr std::string_view kHelp = R"(Usage: trainrun [options] trainer [flags]     Launch and supervise a job
       trainrun doctor [options] [trainer [flags]]
       trainrun status|logs|checkpoint|stop|resize|profile|report RUN_FOLDER

  trainrun -np 2 trainer --experiment mnist --download
  trainrun --hostfile hosts --max-restarts 3 --detach trainer --model_dir runs/a

It drives the mpirun of Open MPI 4.1 or 5, whose other options pass through:
  -np, -n N                 Ranks (default: one per GPU, stated slot or host)
  -N, --npernode N          Ranks per host
  -H, --host a,b:4          Hosts and slots; or --hostfile FILE, or Slurm's
  -x NAME[=VALUE], --map-by, --bind-to, --oversubscribe, --mca KEY VALUE, --wdir

Its own:
  --network-interface NAME  For MPI, NCCL and the ranks' addresses
  --base-port PORT          Of each host's first rank (default: 2410, or any)
  --max-restarts N          Go on from the last checkpoint after a failure
  --backoff SECONDS         The second restart's delay, then doubled (default 1)
  --min-np N                Go on without lost hosts while N ranks are left
  --grace SECONDS           Time to save after TERM or INT (default: 60)
  --detach                  Run in the background; see trainrun logs
  --dry-run [--json]        Print the placement and the mpirun command
)";

// These options of mpirun take one value, and trainrun only passes them on.
constexpr std::string_view kPassedWithValue =
    " x rank-by prefix path timeout output output-filename output-directory display stdin app am tune"
    " launch-agent report-pid report-uri runtime-options tmpdir preload-files xterm with-ft forward-signals"
    " default-hostfile personality ";

struct Rule {
  int values;
  bool passed_on;
  std::function<void(const std::string& flag, const std::vector<std::string>&)> apply;
};

template <typename Number>
Number number_for(const std::string& flag, const std::string& text, Number lowest, Number highest) {
  const auto number = parse_number<Number>(text);
  if (number && *number >= lowest && *number <= highest) return *number;
  throw bad_input("{} takes a number from {} to {}, not '{}'", flag, lowest, highest, text);
}

std::map<std::string, Rule> rules_for(LaunchOptions& options) {
  std::map<std::string, Rule> rules;
  const auto add = [&](std::string_view names, const Rule& rule) {
    for (const std::string& name : split(names, " ")) rules[name] = rule;
  };
  const auto on = [](bool& target) { return Rule{0, false, [&target](auto&, auto&) { target = true; }}; };
  const auto text = [](std::string& target, bool passed_on = false) {
    return Rule{1, passed_on, [&target](auto&, auto& values) { target = values[0]; }};
  };
  const auto count = [](auto& target, int lowest, int highest = 1'000'000) {
    return Rule{1, false, [&target, lowest, highest](auto& flag, auto& values) {
                  target = number_for(flag, values[0], lowest, highest);
                }};
  };
  const auto seconds = [](Seconds& target) {
    return Rule{1, false, [&target](auto& flag, auto& values) {
                  target = Seconds(number_for(flag, values[0], 0.0, 86400.0));
                }};
  };
  add(kPassedWithValue, {1, true, [](auto&, auto&) {}});
  add("np n c", count(options.ranks, 1));
  add("N npernode", count(options.ranks_per_host, 1));
  add("H host", {1, false, [&](auto&, auto& values) { options.host_list += values[0] + ","; }});
  add("hostfile machinefile", text(options.hostfile));
  add("map-by", text(options.map_by));
  add("oversubscribe", on(options.oversubscribe));
  // These are older names for mappings, which mpirun would refuse beside a --map-by.
  for (const char* unit : {"node", "slot", "core", "socket"})
    add(fmt::format("by{}", unit), {0, false, [&options, unit](auto&, auto&) { options.map_by = unit; }});
  add("pernode", {0, false, [&](auto&, auto&) { options.ranks_per_host = 1; }});
  add("npersocket", {1, false, [&](auto& flag, auto& values) {
                       options.map_by =
                           fmt::format("ppr:{}:socket", number_for(flag, values[0], 1, 1'000'000));
                     }});
  add("cpus-per-proc cpus-per-rank", count(options.cores_per_rank, 1));
  add("cpu-set cpu-list", text(options.cpu_set));
  add("rankfile rf", text(options.rankfile));
  add("bind-to", {1, true, [&](auto&, auto&) { options.binding_given = true; }});
  add("wdir wd", text(options.working_folder, true));
  add("mca gmca omca prtemca pmixmca gpmixmca", {2, true, [](auto&, auto&) {}});
  add("network-interface", text(options.network_interface));
  add("base-port", count(options.base_port, 1, 65535));
  add("max-restarts", count(options.max_restarts, 0));
  add("min-np", count(options.min_ranks, 1));
  add("backoff", seconds(options.backoff));
  add("grace", seconds(options.grace));
  add("dry-run", on(options.dry_run));
  add("json", on(options.json));
  add("detach", on(options.detach));
  add("h help", on(options.help));
  add("V version", on(options.version));
  return rules;
}

// trainrun uses the ssh settings too, and passes them on under the names that this mpirun knows.
bool take_ssh_setting(LaunchOptions& options, const std::string& key, const std::string& value) {
  const bool is_agent = key == "plm_ssh_agent" || key.ends_with("_rsh_agent");
  if (!is_agent && key != "plm_ssh_args" && key != "plm_rsh_args") return false;
  (is_agent ? options.ssh_agent : options.ssh_arguments) = value;
  return true;
}

void read_environment(LaunchOptions& options) {
  const auto first_of = [](std::initializer_list<const char*> names, std::string& target) {
    for (const char* name : names) {
      if (target.empty()) target = environment_value(name).value_or("");
    }
  };
  first_of({"PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_rsh_agent"}, options.ssh_agent);
  first_of({"PRTE_MCA_plm_ssh_args", "OMPI_MCA_plm_rsh_args"}, options.ssh_arguments);
  if (options.host_list.empty())
    first_of({"PRTE_MCA_prte_default_hostfile", "OMPI_MCA_orte_default_hostfile"}, options.hostfile);
}

void check(const LaunchOptions& options) {
  if (options.json && !options.dry_run) throw bad_input("--json needs --dry-run");
  if (options.min_ranks && options.ranks && options.min_ranks > options.ranks)
    throw bad_input("--min-np is above -np");
  const std::array mappings{!options.rankfile.empty(), !options.cpu_set.empty(), !options.map_by.empty()};
  if (std::ranges::count(mappings, true) > 1 || (mappings[0] && options.ranks_per_host))
    throw bad_input("--rankfile and --cpu-set are mappings of their own, and can't be combined with another");
  if (std::ranges::count(options.command, ":") > 0)
    throw bad_input("every rank runs one command, and mpirun would take ':' to start another");
}

}  // namespace

bool LaunchOptions::uses_allocation() const {
  return hostfile.empty() && host_list.empty() && rankfile.empty() && !environment_value("MULTI_HLS_IPS") &&
         in_allocation();
}

bool LaunchOptions::names_a_trainer() const {
  return std::filesystem::path(command.front()).filename().string().ends_with("trainer");
}

bool LaunchOptions::names_python() const {
  const std::string program = std::filesystem::path(command.front()).filename();
  return program.starts_with("python") || program.ends_with(".py");
}

LaunchOptions parse_launch_options(const std::vector<std::string>& arguments) {
  LaunchOptions options;
  const auto rules = rules_for(options);
  auto next = arguments.begin();
  while (next != arguments.end() && next->starts_with('-')) {
    const std::string& word = *next++;
    if (word == "--") break;
    const std::string flag = word.substr(0, word.find('='));
    std::string name = flag.substr(flag.starts_with("--") ? 2 : 1);
    std::ranges::replace(name, '_', '-');
    const auto found = rules.find(name);
    if (found == rules.end()) {
      options.for_mpirun.push_back(word);
      continue;
    }
    const Rule& rule = found->second;
    std::vector<std::string> values;
    if (flag != word) values.push_back(word.substr(flag.size() + 1));
    while (std::ssize(values) < rule.values && next != arguments.end()) values.push_back(*next++);
    if (std::ssize(values) != rule.values)
      throw bad_input("{} takes {}", flag, count_of(rule.values, "value"));
    rule.apply(flag, values);
    if (!rule.passed_on || (rule.values == 2 && take_ssh_setting(options, values[0], values[1]))) continue;
    options.for_mpirun.push_back((name.size() == 1 ? "-" : "--") + name);
    options.for_mpirun.insert(options.for_mpirun.end(), values.begin(), values.end());
  }
  options.command.assign(next, arguments.end());
  read_environment(options);
  check(options);
  return options;
}

std::string_view launcher_help() { return kHelp; }

}  // namespace lockstep
