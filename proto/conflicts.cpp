#include "proto/conflicts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "proto/members.h"

namespace lockstep {
namespace {

struct Feature {
  std::string_view setting;
  std::string_view name;     // Messages call the feature by this name.
  std::string_view example;  // These flags turn the feature on.
  bool (*is_on)(const Config&);
};

constexpr Feature kArray{"lr", "an array", "--lr 0.1,0.2",
                         [](const Config& c) { return member_count(c) > 1; }};
constexpr Feature kAutoBatch{"auto_batch_size", "--batch_size auto", "--batch_size auto",
                             [](const Config& c) { return c.trainer().auto_batch_size(); }};
constexpr Feature kDeviceData{"device_data", "--device_data true", "--device_data true",
                              [](const Config& c) { return c.runtime().device_data() == "true"; }};
constexpr Feature kDownload{"download", "--download", "--dataset mnist --download",
                            [](const Config& c) { return c.task().download(); }};
constexpr Feature kEarlyStopping{"early_stopping_patience", "early stopping", "--early_stopping_patience 2",
                                 [](const Config& c) { return c.trainer().early_stopping_patience() > 0; }};
constexpr Feature kEvalFiles{"eval_files", "--eval_files", "--eval_files test.csv",
                             [](const Config& c) { return !c.task().eval_files().empty(); }};
constexpr Feature kFakeData{"fake_data", "--fake_data", "--fake_data",
                            [](const Config& c) { return c.task().fake_data(); }};
constexpr Feature kFloat64{"dtype", "--dtype float64", "--dtype float64",
                           [](const Config& c) { return c.runtime().dtype() != "float32"; }};
constexpr Feature kHoldOut{"validation_fraction", "--validation_fraction", "--validation_fraction 0.1",
                           [](const Config& c) { return c.task().validation_fraction() > 0; }};
constexpr Feature kMixedPrecision{
    "mixed_precision_dtype", "mixed precision", "--mixed_precision_dtype bfloat16",
    [](const Config& c) { return c.runtime().mixed_precision_dtype() != "none"; }};
constexpr Feature kRecovery{"recovery_max_trials", "--recovery_max_trials", "--recovery_max_trials 1",
                            [](const Config& c) { return c.trainer().recovery_max_trials() > 0; }};
constexpr Feature kSearch{"mode", "a search", "--mode tune --search_space space.yaml",
                          [](const Config& c) { return c.trainer().mode() == "tune"; }};
constexpr Feature kSkipBadFiles{"skip_bad_files", "--skip_bad_files", "--skip_bad_files",
                                [](const Config& c) { return c.task().skip_bad_files(); }};
constexpr Feature kSyncBatchNorm{"sync_batchnorm", "--sync_batchnorm", "--sync_batchnorm",
                                 [](const Config& c) { return c.runtime().sync_batchnorm(); }};
constexpr Feature kVirtualRanks{"virtual_ranks", "--virtual_ranks", "--virtual_ranks 2",
                                [](const Config& c) { return c.trainer().virtual_ranks() > 0; }};
constexpr Feature kResizedCrop{
    "random_resized_crop", "--random_resized_crop", "--random_resized_crop",
    [](const Config& c) { return c.task().augment() && c.task().random_resized_crop(); }};
constexpr Feature kTrivialAugment{
    "trivial_augment", "--trivial_augment", "--trivial_augment",
    [](const Config& c) { return c.task().augment() && c.task().trivial_augment(); }};
constexpr Feature kColorJitter{"color_jitter", "--color_jitter", "--color_jitter 0.4", [](const Config& c) {
                                 return c.task().augment() && !c.task().color_jitter().empty();
                               }};
constexpr Feature kErasing{
    "random_erasing", "--random_erasing", "--random_erasing 0.25",
    [](const Config& c) { return c.task().augment() && c.task().random_erasing() > 0; }};

constexpr Feature kEager{"engine", "--engine eager", "--engine eager",
                         [](const Config& c) { return c.runtime().engine() == "eager"; }};
constexpr Feature kCompile{"compile", "--compile", "--compile",
                           [](const Config& c) { return c.runtime().compile(); }};
constexpr Feature kCutMix{"cutmix", "--cutmix", "--cutmix 1",
                          [](const Config& c) { return std::ranges::max(c.task().cutmix()) > 0; }};
constexpr Feature kInitSeed{"init_seed", "--init_seed", "--init_seed 2",
                            [](const Config& c) { return !c.trainer().init_seed().empty(); }};
constexpr Feature kLayerDecay{"layer_decay", "--layer_decay", "--layer_decay 0.8", [](const Config& c) {
                                return std::ranges::min(c.trainer().layer_decay()) < 1;
                              }};
constexpr Feature kMixup{"mixup", "--mixup", "--mixup 0.2",
                         [](const Config& c) { return std::ranges::max(c.task().mixup()) > 0; }};
constexpr Feature kMuon{"optimizer", "Muon", "--optimizer muon",
                        [](const Config& c) { return c.trainer().optimizer() == "muon"; }};
constexpr Feature kOtherMode{"mode", "this mode", "--mode eval", [](const Config& c) {
                               return !c.trainer().mode().starts_with("train") &&
                                      c.trainer().mode() != "predict";
                             }};
constexpr Feature kRecompute{"recompute", "--recompute", "--recompute auto",
                             [](const Config& c) { return !c.runtime().recompute().empty(); }};

struct Conflict {
  Feature feature;  // The error message says where `feature` was set.
  Feature other;
  std::string_view reason;
};

constexpr std::string_view kOnTheHost = "only the host's loader does that";
constexpr std::string_view kMixInCollate = "it rewrites a graph's loss; mix in the collate_fn instead";

constexpr auto kConflicts = std::to_array<Conflict>({
    {kSyncBatchNorm, kVirtualRanks, "their slices don't all run at once"},
    {kVirtualRanks, kAutoBatch, "the micro-batches decide the bits, so it needs a number for --batch_size"},
    {kRecovery, kArray, "an array does not roll back: a member that diverges is frozen, and the rest go on"},
    {kRecovery, kSearch, "a search does not roll back: a trial that diverges is dropped, and the rest go on"},
    {kEarlyStopping, kSearch, "a search ends its poor trials itself; see --search and --eta"},
    {kSearch, kArray, "tune makes its own arrays; move the lists into the --search_space"},
    {kFloat64, kMixedPrecision, "mixed precision needs float32 weights"},
    {kDownload, kFakeData, "generated data needs no files"},
    {kEvalFiles, kHoldOut, "both say what to evaluate on"},
    {kDeviceData, kResizedCrop, kOnTheHost},
    {kDeviceData, kTrivialAugment, kOnTheHost},
    {kDeviceData, kColorJitter, kOnTheHost},
    {kDeviceData, kErasing, kOnTheHost},
    {kDeviceData, kSkipBadFiles, kOnTheHost},
    {kAutoBatch, kEager, "only a graph can be tried without side effects; give a number"},
    {kCompile, kEager, "it compiles a graph; call torch.compile on the module instead"},
    {kCutMix, kEager, kMixInCollate},
    {kMixup, kEager, kMixInCollate},
    {kInitSeed, kEager, "a module keeps the weights that it was made with"},
    {kLayerDecay, kEager, "only a graph shows the order of the layers; use --param_groups"},
    {kMuon, kEager, "only a graph shows which matrices are hidden; give those a group in --param_groups"},
    {kOtherMode, kEager, "Python ranks only train and predict"},
    {kRecompute, kEager, "it rewrites a graph; use torch.utils.checkpoint in the model instead"},
    {kSyncBatchNorm, kEager, "it rewrites a graph"},
});

}  // namespace

void refuse_conflicts(const Configuration& configuration) {
  for (const auto& [feature, other, reason] : kConflicts) {
    if (feature.is_on(configuration.values) && other.is_on(configuration.values))
      configuration.require(false, feature.setting,
                            fmt::format("can't be combined with {}: {}", other.name, reason));
  }
}

std::string conflicts_markdown() {
  std::string text = "\n### Features that don't combine\n\n| This | With this | Why not |\n|---|---|---|\n";
  for (const auto& [feature, other, reason] : kConflicts)
    text += fmt::format("| `{}` | `{}` | {} |\n", feature.example, other.example, reason);
  return text;
}

}  // namespace lockstep
