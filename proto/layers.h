#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "proto/choices.h"
#include "proto/schema.h"

namespace lockstep {

// An Assignment is a setting's unparsed value from one layer: a preset, a file, an override or a flag.
struct Assignment {
  const Setting* setting;
  std::vector<std::string> words;
  std::string origin;  // such as "a.yaml:3: trainer.lr" or "--lr"
};
using Assignments = std::vector<Assignment>;

// Parses YAML or JSON text, which errors call `source`.
Assignments parse_document(const std::string& text, std::string_view source);

// Parses --params_override, which is "a.b=1,c.d=[2,3]", an inline YAML or JSON map, or the name of a file.
Assignments parse_overrides(const std::string& text);

// Splits a list that is written as "0.1,0.01" or as "[0.1, 0.01]".
std::vector<std::string> split_list(std::string_view text);
// Splits the text that is given for a setting into its values. An error names `origin`.
std::vector<std::string> words_in(const Setting& setting, const std::string& text, std::string_view origin);

// ResumeInfo holds what the run folder's last start has settled, or the run whose weights are evaluated.
struct ResumeInfo {
  bool resumes = false;        // The run has already trained on this data.
  bool keeps_guesses = false;  // Ambiguous data is read as the stored run read it, with a warning.
  bool evaluated = false;      // The run behind the evaluated weights was found, and gives the classes.
  std::int64_t classes = 0;    // The count is 0 if it was not stored.
  std::vector<std::string> class_names;
  bool multi_label = false;
  std::string mixed_precision;   // The resumed run has computed in this type.
  bool same_samples = false;     // The run is resumed, and its training data must not have changed.
  bool records_samples = false;  // This start trains, and so will hold the run folder.
};

// A Configuration holds the values that the layers add up to, and records which of them the user chose.
struct Configuration {
  Config values;
  std::map<std::string, std::string> origins;  // keyed by setting; only for values that the user gave
  Choices choices;                             // The values were validated against these choices.
  Config preset;                               // the values before the user's layers
  ResumeInfo resume;
  bool is_trial = false;  // In a search, other trials may give a setting its effect.

  bool given(std::string_view name) const { return origins.contains(find_setting(name).key()); }
  // Returns whether the user expects the setting to have an effect. A params.yaml gives every setting, so a
  // value from a file counts only if it is neither the schema's nor the preset's.
  bool chosen(const Setting& setting) const;
  // Returns the entry that the setting `flag` selects, and then any that parameter groups name.
  std::vector<const Choice*> entries(const std::string& flag) const;
  // Returns where the user gave the setting, or its flag if the user did not give it.
  std::string origin(std::string_view name) const;
  // Unless `holds` is true, throws bad input that says where `setting` was set.
  void require(bool holds, std::string_view setting, std::string_view problem) const;
};

// Applies the defaults, then the named preset, then `given` in order, and validates the result.
Configuration resolve_layers(const Assignments& given, Choices choices);

// Reads a file that lists every setting, such as a run's params.yaml. No preset applies, and nothing is
// validated.
Config read_config(const std::filesystem::path& file);

// These functions convert settings to and from a manifest. A setting that it lacks takes its default.
std::map<std::string, std::string> to_texts(const Config& config);
Config from_texts(const std::map<std::string, std::string>& texts);

}  // namespace lockstep
