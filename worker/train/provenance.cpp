#include "worker/train/provenance.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "base/unicode.h"
#include "collectives/exchange.h"
#include "job/manifest.h"
#include "job/run_folder.h"
#include "proto/members.h"
#include "proto/validate.h"

namespace lockstep {
namespace {

constexpr const char* kShardIndex = "model.safetensors.index.json";

using SettingTexts = std::map<std::string, std::string>;

constexpr const char* kSettingsKey = "lockstep.settings";
constexpr const char* kMultiLabelKey = "lockstep.multi_label";
constexpr const char* kClassCountKey = "lockstep.classes";

bool is_among(const Setting& setting, std::string_view flags) {
  return std::ranges::count(split(flags, " "), setting.flag()) > 0;
}

// Returns whether the setting selects samples. Such a setting holds only for the run's own data.
bool selects_data(const Setting& setting) {
  return is_among(
      setting,
      "datadir dataset fake_data generated_samples generated_eval_samples validation_fraction split_seed "
      "train_files eval_files path_column image_dir skip_labels token_dtype token_header word_column tasks "
      "vocab_file encoding");
}

bool shapes_evaluation(const Setting& setting) {
  return !selects_data(setting) &&
         (setting.about().role() == About::MODEL ||
          is_among(setting, "dtype seed mask_fraction label_column label_kind lora_alpha"));
}

template <typename T>
T stored_or_empty(const std::string& json) {
  try {
    return parse_json_or_null(json).get<T>();
  } catch (const nlohmann::json::exception&) {
    return {};  // Another program has written this metadata.
  }
}

bool same_data(const Configuration& configuration, const TaskConfig& run) {
  const TaskConfig& task = configuration.values.task();
  if (!task.data_source().empty() || !run.data_source().empty())
    return task.data_source() == run.data_source();
  std::error_code unknown;
  if (configuration.given("datadir"))
    return task.datadir() == run.datadir() || fs::equivalent(task.datadir(), run.datadir(), unknown);
  return (!configuration.given("dataset") || task.dataset() == run.dataset()) &&
         (!configuration.given("fake_data") || task.fake_data() == run.fake_data());
}

// Reduces an array's list of lora_alpha to one value, if the file is one member's.
void keep_members_alpha(SettingTexts& settings, const fs::path& file) {
  const auto alphas = settings.find(find_setting("lora_alpha").key());
  const std::vector<std::string> words = split_list(alphas != settings.end() ? alphas->second : "");
  for (int member = 0, members = static_cast<int>(words.size()); member < members; ++member) {
    if (file == member_file(kModelFile, member, members)) alphas->second = words[member];
  }
}

}  // namespace

Metadata provenance_of(const Config& config, const Task& task) {
  SettingTexts settings;
  for (const Setting& setting : all_settings()) {
    // A local path stays out, since weights get passed on.
    const bool is_path = setting.flag() == "model" && names_a_file(config.task().model());
    if (shapes_evaluation(setting) && !is_path) settings[setting.key()] = setting.text(config);
  }
  return {{kSettingsKey, dump_json(settings)},
          {kClassCountKey, std::to_string(task.class_count())},
          {kMultiLabelKey, dump_json(task.multi_label())}};
}

fs::path weights_file_at(const fs::path& path) {
  if (!fs::is_directory(path)) return path;
  for (const fs::path& folder : weight_folders(path)) {
    if (fs::exists(folder / kModelFile)) return folder / kModelFile;
  }
  if (fs::exists(path / kShardIndex)) return path / kShardIndex;
  if (fs::exists(path / "pytorch_model.bin") || fs::exists(path / "pytorch_model.bin.index.json")) {
    throw bad_input(
        "--init_checkpoint: {} holds pickled weights, which are never opened; load them with "
        "from_pretrained, and save_pretrained writes {}",
        path.string(), kModelFile);
  }
  throw bad_input("--init_checkpoint: {} holds no {}; for a member of an array, name its file", path.string(),
                  kModelFile);
}

Provenance Provenance::of(const fs::path& weights) {
  const fs::path folder = fs::weakly_canonical(fs::absolute(weights).parent_path());
  const RunFolder run{folder.parent_path().parent_path()};
  const bool is_checkpoint = fs::exists(folder / kManifestFile);
  Provenance found{.assets = is_checkpoint ? run.latest_export() : folder};
  Metadata metadata;
  for (const fs::path& file : {found.assets / weights.filename(), found.assets / "model-0.safetensors"}) {
    if (metadata.empty() && fs::is_regular_file(file)) metadata = read_metadata(InputFile(file).map().view);
  }
  found.settings = stored_or_empty<SettingTexts>(metadata[kSettingsKey]);
  found.classes = std::clamp<std::int64_t>(parse_number<std::int64_t>(metadata[kClassCountKey]).value_or(0),
                                           0, kMaxClasses);
  found.class_names = stored_or_empty<std::vector<std::string>>(metadata["classes"]);
  found.multi_label = metadata[kMultiLabelKey] == "true";

  // A run folder's settings come before the file's, since they describe the data too.
  if (is_checkpoint) {
    const Manifest manifest = open_manifest(read_file(folder / kManifestFile));
    found.settings = {manifest.settings().begin(), manifest.settings().end()};
  } else if (folder == run.latest_export() || folder == run.best_export()) {
    if (fs::exists(run.params())) found.settings = to_texts(read_config(run.params()));
  } else if (folder.filename() == "best" && fs::exists(RunFolder{folder}.params())) {
    found.settings = to_texts(read_config(RunFolder{folder}.params()));
  }
  keep_members_alpha(found.settings, weights.filename());
  return found;
}

void refuse_other_alpha(const Signature& model, const fs::path& weights) {
  if (model.adapters.empty()) return;
  const Config run = from_texts(Provenance::of(weights).settings);
  for (const double alpha : run.task().lora_alpha()) {
    if (std::ranges::any_of(model.adapters, [&](const auto& entry) { return entry.second.alpha != alpha; }))
      throw bad_input("--init_checkpoint: {} was trained with --lora_alpha {}; give that too",
                      weights.string(), alpha);
  }
}

void Provenance::share(Communicator& host) {
  const auto all = parse_json(broadcast_text(host, dump_json({{"settings", settings},
                                                              {"classes", classes},
                                                              {"names", class_names},
                                                              {"multi_label", multi_label}})),
                              "a run's settings");
  all["settings"].get_to(settings);
  all["classes"].get_to(classes);
  all["names"].get_to(class_names);
  all["multi_label"].get_to(multi_label);
}

void Provenance::apply_to(Configuration& configuration) const {
  configuration.resume = {.evaluated = !settings.empty() || !class_names.empty(),
                          .classes = classes,
                          .class_names = class_names,
                          .multi_label = multi_label};
  const Config run = from_texts(settings);
  // A run folder never decides what code runs.
  const TaskConfig& task = configuration.values.task();
  if (!run.task().data_source().empty() && task.data_source().empty() && task.datadir().empty() &&
      !task.fake_data())
    throw bad_input("the weights were trained on Python data; give --data_source again, or a --datadir");
  const bool is_runs_data = settings.contains("task.datadir") && same_data(configuration, run.task());
  // Other files in the run's folder of data are read as those were, but nothing is held out of them.
  const auto& files = configuration.values.task().eval_files();
  const bool other_files =
      configuration.given("eval_files") && !std::ranges::equal(files, run.task().eval_files());
  configuration.resume.resumes = configuration.resume.keeps_guesses = is_runs_data && !other_files;
  const auto is_replaced = [&](const Setting& setting) {
    return other_files || configuration.values.trainer().mode() == "predict"
               ? is_among(setting, "validation_fraction split_seed")
               : setting.flag() == "eval_files" && configuration.values.task().validation_fraction() > 0;
  };
  std::vector<std::string> taken;
  for (const Setting& setting : all_settings()) {
    const std::string current = setting.text(configuration.values);
    const bool carries_over =
        shapes_evaluation(setting) || (is_runs_data && selects_data(setting) && !is_replaced(setting));
    if (!carries_over || !settings.contains(setting.key()) || current == setting.text(run)) continue;
    if (!configuration.given(setting.key())) {
      setting.copy(run, configuration.values);
      taken.push_back(fmt::format("{} {}", setting.flag(), setting.text(run)));
    } else if (!selects_data(setting) && setting.flag() != "model") {
      log::info("{} is {}, though the weights were trained with {}", configuration.origin(setting.key()),
                current, setting.text(run));
    }
  }
  if (!taken.empty()) log::info("as in the run that made the weights: {}", fmt::join(taken, ", "));
}

void Provenance::check(const Task& task) const {
  const std::vector<std::string> names = task.class_names();
  // Names are compared as they were stored, since a folder's name need not be UTF-8.
  const auto alike = [](const std::string& one, const std::string& other) {
    return composed(dump_json(one)) == composed(dump_json(other));
  };
  if (!names.empty() && !class_names.empty() && !std::ranges::equal(names, class_names, alike))
    throw bad_input("the weights are for the classes {}, but the data has {}", some_of(class_names, 6),
                    some_of(names, 6));
  for (const auto& [name, text] : task.assets()) {
    if (!settings.empty() && fs::exists(assets / name) && read_file(assets / name) != text)
      throw bad_input("the weights were trained with another vocabulary or other classes: see {}",
                      (assets / name).string());
  }
}

}  // namespace lockstep
