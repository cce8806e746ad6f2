#include "worker/train/idle_settings.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace lockstep {
namespace {

void check_unread(const Configuration& configuration, const ReadOptions& read_options) {
  const DataSummary& summary = *read_options.summary;
  if (summary.settings.empty()) return;  // the task reads its data by itself
  for (const Setting& setting : all_settings()) {
    if (!setting.about().data_dependent() || summary.settings.contains(setting.flag()) ||
        !configuration.chosen(setting))
      continue;
    read_options.ambiguous(bad_input("{} has no effect on this data{}", configuration.origin(setting.key()),
                                     summary.origins.empty() ? "" : ": " + summary.origins.begin()->second));
  }
}

void check_overridden(const Configuration& configuration, const ReadOptions& read_options) {
  const TaskConfig& task = configuration.values.task();
  const TrainerConfig& trainer = configuration.values.trainer();
  const auto idle_if = [&](bool idle, std::string_view name, std::string_view when) {
    if (idle && configuration.chosen(find_setting(name)))
      read_options.ambiguous(bad_input("{} has no effect {}", configuration.origin(name), when));
  };
  idle_if(task.resize_size() > 0 && task.resize_size() < task.image_size(), "resize_size",
          "below --image_size");
  idle_if(task.data_source().empty() && !configuration.values.runtime().compile(), "python",
          "without --data_source or --compile");
  idle_if(task.validation_fraction() == 0, "split_seed", "without --validation_fraction");
  const bool group_decays = std::ranges::any_of(trainer.param_groups(), [](const ParamGroup& group) {
    return !group.weight_decay().empty() && std::ranges::max(group.weight_decay()) > 0;
  });
  idle_if(std::ranges::max(trainer.weight_decay()) == 0 && !group_decays, "no_decay",
          "without --weight_decay");
  for (const char* name : {"trivial_augment", "color_jitter", "random_erasing"})
    idle_if(!task.augment(), name, "with --augment=false");
  for (const char* name : {"eta", "skip_last"})
    idle_if(trainer.mode() != "tune", name, "without --mode tune");
  // A params.yaml has both, since the first start works the rate out.
  const double scaled = trainer.lr_per_sample() * static_cast<double>(trainer.global_batch_size());
  const bool own_rate = !trainer.lr().empty() && trainer.lr(0) != scaled && !configuration.resume.resumes;
  idle_if(own_rate && configuration.origin("lr_per_sample") == "--lr_per_sample", "lr_per_sample",
          "while there is an --lr; pass --lr= as well");
}

// Only the user can know that a target of several numbers does not say where something is.
void check_unasked_augmentation(const Configuration& configuration, const ReadOptions& read_options) {
  const std::array names{"augment", "crop_padding", "flip", "random_resized_crop", "trivial_augment"};
  if (!read_options.summary->may_leave_coordinates ||
      std::ranges::any_of(names, [&](const char* name) { return configuration.given(name); }))
    return;
  read_options.ambiguous(bad_input(
      "the preset shifts or mirrors the images, but would not move targets that are coordinates; pass "
      "--augment=false, or --augment if they are something else"));
}

}  // namespace

void check_idle_settings(const Configuration& configuration, const ReadOptions& read_options) {
  check_unread(configuration, read_options);
  check_unasked_augmentation(configuration, read_options);
  if (!configuration.is_trial) check_overridden(configuration, read_options);
}

}  // namespace lockstep
