#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "job/events.h"
#include "job/guard.h"
#include "launcher/client.h"
#include "launcher/daemon.h"
#include "launcher/mpirun.h"
#include "launcher/plan.h"
#include "launcher/supervisor.h"

namespace lockstep {
namespace {

int print(std::string_view text) {
  fmt::print("{}", text);
  return 0;
}

int trainrun(std::vector<std::string> arguments) {
  if (arguments.size() > 1 && arguments.front() == kGuardFlag)
    run_under_guard({arguments.begin() + 1, arguments.end()});
  if (!arguments.empty() && is_client_command(arguments.front())) return run_client(arguments);
  const bool examining = !arguments.empty() && arguments.front() == "doctor";
  if (examining) arguments.erase(arguments.begin());

  const LaunchOptions options = parse_launch_options(arguments);
  if (options.help) return print(launcher_help());
  if (options.version) return print(fmt::format("trainrun (Lockstep) {}\n", version()));
  if (examining && (options.dry_run || options.detach))
    throw bad_input("doctor takes neither --dry-run nor --detach");
  if (examining) return doctor(options);
  if (options.command.empty()) throw bad_input("there is no command to run; see trainrun --help");
  if (options.dry_run) return print(describe_dry_run(options));
  return options.detach ? detach(options) : supervise(options);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::report_to_caller();
  try {
    return lockstep::trainrun({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    lockstep::log::write(lockstep::log::Level::kError, error.what());
    return static_cast<int>(lockstep::exit_code_of(error));
  }
}
