#include "worker/tasks/registry.h"

#include <fmt/ranges.h>

#include "base/names.h"
#include "loader/download.h"
#include "proto/foreign.h"
#include "proto/validate.h"

namespace lockstep {

Choices Registry::choices() const {
  const auto names = [](const auto& entries) {
    std::vector<Choice> choices;
    choices.reserve(entries.size());
    for (const auto& entry : entries) {
      choices.emplace_back(std::string(entry.name));
      if constexpr (requires { entry.settings; }) choices.back().settings = entry.settings;
    }
    return choices;
  };
  std::vector<Choice> sets = names(datasets);
  std::ranges::copy(names(published_sets()), std::back_inserter(sets));
  sets.insert(sets.end(), {{"demo"}, {"imagenet"}});
  return {{"model", names(models)},
          {"task", names(tasks)},
          {"dataset", sets},
          {"optimizer", {optimizers.begin(), optimizers.end()}},
          {"lr_scheduler_type", {schedules.begin(), schedules.end()}},
          {"mode", {modes.begin(), modes.end()}}};
}

Model Registry::make_model(const ModelRequest& request, std::string_view task) const {
  const std::string& name = request.config.model();
  if (!names_a_file(name)) {
    const auto last = std::ranges::find(models.rbegin(), models.rend(), name, &ModelEntry::name);
    if (last == models.rend()) refuse_foreign("model=" + name, "--model " + name);
    const ModelEntry& entry = last != models.rend() ? *last : find_named(models, "model", name);
    if (entry.task == task) return entry.make(request);
  }
  std::vector<std::string> suitable;
  for (const ModelEntry& entry : models) {
    if (entry.task == task) suitable.push_back(entry.name);
  }
  throw bad_input("--task {} can't train --model {}; it takes {}", request.config.kind(), name,
                  fmt::join(suitable, ", "));
}

}  // namespace lockstep
