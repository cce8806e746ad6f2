#include "worker/trainer/trainer.h"

#include <algorithm>
#include <exception>
#include <optional>

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "collectives/mpi/world.h"
#include "job/events.h"
#include "loader/download.h"
#include "proto/command_line.h"
#include "proto/help.h"
#include "proto/presets.h"
#include "worker/device/cuda.h"
#include "worker/rank/warnings.h"
#include "worker/trainer/process.h"

namespace lockstep {
namespace {

std::string listing(const Registry& registry) {
  std::string text;
  const auto add = [&](std::string_view title, const auto& entries) {
    text += fmt::format("{}:\n", title);
    std::size_t width = 0;
    for (const auto& entry : entries) width = std::max(width, entry.name.size());
    for (const auto& entry : entries) text += fmt::format("  {:<{}}  {}\n", entry.name, width, entry.summary);
  };
  add("Presets (--experiment)", presets());
  add("Models (--model)", registry.models);
  add("Tasks (--task)", registry.tasks);
  add("Optimizers (--optimizer)", registry.optimizers);
  add("Schedules (--lr_scheduler_type)", registry.schedules);
  add("Modes (--mode)", registry.modes);
  text += "Data sets (--dataset):\n  demo imagenet";
  for (const PublishedSet& set : published_sets()) text += fmt::format(" {}", set.name);
  text += "\n";
  if (!registry.datasets.empty()) add("Added data sets", registry.datasets);
  return text;
}

std::string answer(const CommandLine& command, const Registry& registry) {
  switch (command.action) {
    case CommandLine::Action::kHelp: return help_text(false, registry.choices());
    case CommandLine::Action::kHelpAll: return help_text(true, registry.choices());
    case CommandLine::Action::kReference: return reference_markdown(registry.choices());
    case CommandLine::Action::kList: return listing(registry);
    case CommandLine::Action::kPrintConfig: return to_yaml(command.configuration.values);
    default:
      return fmt::format("trainer (Lockstep{}) {}\n",
                         cuda_version() > 0 ? fmt::format(" for CUDA {}", cuda_version()) : "", version());
  }
}

// Runs `body`. What fails on all ranks together is reported once; what fails on this rank alone is reported
// from here and ends the process, and with it the job.
ExitCode reporting_failures(const RankProcess& process, const std::function<ExitCode()>& body) {
  try {
    return body();
  } catch (const AgreedError& error) {
    if (process.host().rank() == 0) log::error("{}", error.what());
    return error.code();
  } catch (const std::exception& error) {
    process.die(error);
  }
}

ExitCode join_and_run(const Configuration& configuration, const std::exception_ptr& refusal,
                      const Registry& registry) {
  TorchWarnings warnings;  // NOLINT(misc-const-correctness): LibTorch changes it
  // The process is outside the handlers, so buffers that a collective may be using outlive a failure.
  RankProcess process(configuration, registry);
  const ExitCode code = reporting_failures(process, [&] {
    together(process.host(), [&] {
      if (refusal) std::rethrow_exception(refusal);
    });
    return process.session().run();
  });
  return reporting_failures(process, [&] {
    process.leave();
    return code;
  });
}

}  // namespace

int run_trainer(const std::vector<std::string>& arguments, const Registry& registry) {
  report_to_caller();
  const Launch launch = launch_from_environment().value_or(Launch{});
  try {
    CommandLine command;
    std::exception_ptr refusal;
    try {
      command = parse_command_line(arguments, registry.choices());
    } catch (const Error&) {
      // The error waits until the ranks can compare notes, since a file may be missing on one host only.
      if (launch.size == 1) throw;
      refusal = std::current_exception();
      command.configuration.values = default_config();
    }
    if (command.action == CommandLine::Action::kRun)
      return static_cast<int>(join_and_run(command.configuration, refusal, registry));
    if (launch.rank == 0) fmt::print("{}", answer(command, registry));
    return 0;
  } catch (const std::exception& error) {
    log::error("{}", first_line(error));
    return static_cast<int>(exit_code_of(error));
  }
}

}  // namespace lockstep
