#include "proto/help.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "base/text.h"
#include "proto/conflicts.h"
#include "proto/layers.h"

namespace lockstep {
namespace {

constexpr std::string_view kUsage = R"(Usage: [mpirun -np N] trainer [flags]
Trains one model on all ranks. Running the same command again resumes it.

  mpirun -np 2 trainer --experiment mnist --download
  mpirun -np 8 trainer --model mine.pt2 --datadir photos --lr 0.1,0.03

)";

constexpr std::string_view kOtherFlags =
    R"(  --config_file      YAML or JSON with the sections task, trainer and runtime
  --params_override  trainer.lr=0.1,task.hidden_sizes=[64,32]
  --print_config     Print what the preset, files and flags add up to
  --list             List the presets, models, tasks, optimizers and modes
  --help_all         List every setting, with its type and default; --version
)";

std::string section_of(const Setting& setting) { return split(setting.key(), ".").front(); }

std::string type_of(const Setting& setting, const Choices& choices) {
  const auto values = choices.find(setting.flag());
  return values == choices.end() || !setting.about().registered()
             ? setting.type_name()
             : fmt::format("{}", fmt::join(names_of(values->second), "|"));
}

// A run without --experiment starts from the demo preset, and not from the schema alone.
std::string default_of(const Setting& setting, std::string_view quote) {
  static const Configuration kUsual = resolve_layers({}, {});
  const std::string initial = setting.text(default_config());
  const std::string usual = setting.text(kUsual.preset);
  return fmt::format("{0}{1}{0}{2}", quote, initial,
                     initial == usual ? "" : fmt::format("; {0}{1}{0} without --experiment", quote, usual));
}

}  // namespace

std::string help_text(bool all, const Choices& choices) {
  std::string text(kUsage);
  std::string section;
  for (const Setting& setting : all_settings()) {
    if (all) {
      if (std::exchange(section, section_of(setting)) != section_of(setting)) text += section + ":\n";
      text += fmt::format("  --{} <{}> (default {})\n      {}\n", fmt::join(setting.flags(), ", --"),
                          type_of(setting, choices), default_of(setting, ""), setting.about().help());
    } else if (!setting.about().brief().empty()) {
      text += fmt::format("  --{:<17}{}\n", setting.flag(), setting.about().brief());
    }
  }
  return text.append(kOtherFlags);
}

std::string reference_markdown(const Choices& choices) {
  std::string text;
  std::string section;
  for (const Setting& setting : all_settings()) {
    if (std::exchange(section, section_of(setting)) != section_of(setting)) {
      text += fmt::format("\n### {}\n\n| Key | Type | Default | Fixed | Meaning |\n|---|---|---|---|---|\n",
                          section);
    }
    const std::string name = split(setting.key(), ".").back();
    const std::string flags = setting.flags() == std::vector{name}
                                  ? ""
                                  : fmt::format(" (`--{}`)", fmt::join(setting.flags(), "`, `--"));
    text += fmt::format("| `{}`{} | {} | {} | {} | {} |\n", name, flags,
                        fmt::join(split(type_of(setting, choices), "|"), ", "), default_of(setting, "`"),
                        setting.about().role() == About::FREE ? "" : "yes", setting.about().help());
  }
  return text + conflicts_markdown();
}

}  // namespace lockstep
