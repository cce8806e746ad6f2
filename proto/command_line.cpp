#include "proto/command_line.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"
#include "proto/foreign.h"

namespace lockstep {
namespace {

using Action = CommandLine::Action;

constexpr std::array<std::pair<const char*, Action>, 6> kActions{{
    {"-h,--help", Action::kHelp},
    {"--help_all", Action::kHelpAll},
    {"--help_markdown", Action::kReference},
    {"--list", Action::kList},
    {"--version", Action::kVersion},
    {"--print_config", Action::kPrintConfig},
}};

bool is_flag(const std::string& argument) { return argument.starts_with("--"); }

// Spells every flag with underscores, and gives `--x=` its empty value, which CLI11 would replace by the
// next argument.
std::vector<std::string> normalised(std::vector<std::string> arguments) {
  std::vector<std::string> result;
  for (std::string& argument : arguments) {
    const std::size_t name_end = std::min(argument.find('='), argument.size());
    if (is_flag(argument))
      std::replace(argument.begin() + 2, argument.begin() + static_cast<std::ptrdiff_t>(name_end), '-', '_');
    if (is_flag(argument) && name_end + 1 == argument.size()) {
      result.push_back(argument.substr(0, name_end));
      result.emplace_back();
    } else {
      result.push_back(std::move(argument));
    }
  }
  return result;
}

void add_setting(CLI::App& app, const Setting& setting, Assignments& flags) {
  const auto record = [&setting, &flags](const CLI::results_t& values) {
    Assignment assignment{&setting, {}, "--" + setting.flag()};
    for (const std::string& value : values) {
      if (is_flag(value)) throw bad_input("{} needs a value", assignment.origin);
      const auto words = words_in(setting, value, assignment.origin);
      assignment.words.insert(assignment.words.end(), words.begin(), words.end());
    }
    flags.push_back(std::move(assignment));
    return true;
  };
  CLI::Option* option = app.add_option(fmt::format("--{}", fmt::join(setting.flags(), ",--")), record);
  option->trigger_on_parse();  // The callback runs for each mention in order, so that the last one wins.
  if (setting.is_list() && !setting.is_groups())
    option->expected(1, CLI::detail::expected_max_vector_size)->allow_extra_args();
  if (setting.is_switch() || setting.about().choices() == "auto true false")
    option->expected(0, 1)->default_str("true");
}

[[noreturn]] void refuse(const std::string& argument, const CLI::App& app) {
  if (!argument.starts_with('-')) throw bad_input("unexpected argument '{}'; see trainer --help", argument);
  std::vector<std::string> flags;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  }
  const std::string name = argument.substr(0, argument.find('='));
  refuse_foreign(name.substr(std::min(name.find_first_not_of('-'), name.size())), name);
  throw bad_input("unknown flag {}; did you mean {}?", name, nearest_name(name, flags));
}

}  // namespace

CommandLine parse_command_line(std::vector<std::string> arguments, const Choices& choices) {
  CommandLine result;
  std::vector<std::string> files;
  std::vector<std::string> overrides;
  Assignments flags;

  CLI::App app;
  app.set_help_flag();
  app.allow_extras();
  for (const auto& [name, action] : kActions) {
    app.add_flag_callback(name, [&result, action] { result.action = action; });
  }
  app.add_option("--config_file", files);
  app.add_option("--params_override", overrides);
  for (const Setting& setting : all_settings()) add_setting(app, setting, flags);
  try {
    arguments = normalised(std::move(arguments));
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const bool has_value = i + 1 < arguments.size() && !arguments[i + 1].starts_with('-');
      if (arguments[i].starts_with("--version=") || (arguments[i] == "--version" && has_value))
        refuse_foreign("version", "--version with a value");
    }
    std::ranges::reverse(arguments);
    app.parse(arguments);
  } catch (const CLI::ArgumentMismatch& error) {
    throw bad_input("{} needs a value", split(error.what(), ":").front());
  } catch (const CLI::ParseError& error) {
    throw bad_input("{}", error.what());
  }
  if (const auto extras = app.remaining(); !extras.empty()) refuse(extras.front(), app);
  if (result.action != Action::kRun && result.action != Action::kPrintConfig) return result;

  Assignments assignments;
  const auto add = [&](const Assignments& layer) {
    assignments.insert(assignments.end(), layer.begin(), layer.end());
  };
  for (const std::string& file : files) add(parse_document(read_text_file(file), file));
  for (const std::string& text : overrides) add(parse_overrides(text));
  // The variables override the files, since a params.yaml sets everything.
  for (const auto& [variable, name] :
       {std::pair(kBasePortVariable, "base_port"), std::pair(kInterfaceVariable, "network_interface")}) {
    if (const auto value = environment_value(variable)) add({{&find_setting(name), {*value}, variable}});
  }
  add(flags);
  result.configuration = resolve_layers(assignments, choices);
  return result;
}

}  // namespace lockstep
