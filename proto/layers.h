#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "proto/choices.h"
#include "proto/schema.h"

namespace lockstep {

// One value from one layer, not yet parsed.
struct Assignment {
  const Setting* setting;
  std::vector<std::string> words;
  std::string origin;  // "a.yaml:3: trainer.lr", "--lr"
};
using Assignments = std::vector<Assignment>;

// YAML or JSON. `source` names it in errors.
Assignments parse_document(const std::string& text, std::string_view source);

// "a.b=1,c.d=[2,3]", an inline YAML or JSON map, or the name of a file.
Assignments parse_overrides(const std::string& text);

// "0.1,0.01" or "[0.1, 0.01]".
std::vector<std::string> split_list(std::string_view text);
// The words in one piece of text that is given for a setting. Bad input names `origin`.
std::vector<std::string> words_in(const Setting& setting, const std::string& text, std::string_view origin);

// This is what the run folder's last start has settled, or the run whose weights are evaluated.
struct ResumeInfo {
  bool resumes = false;        // The data is that of a run that has trained on it already.
  bool keeps_guesses = false;  // Ambiguous data is read as that run read it, with a warning.
  bool evaluated = false;      // A run whose weights are evaluated was found, and the classes are its own.
  std::int64_t classes = 0;    // The count is 0 if it was not stored.
  std::vector<std::string> class_names;
  bool multi_label = false;
  std::string mixed_precision;   // A run that is resumed has computed in this type.
  bool same_samples = false;     // The run is resumed, and its training data may not have changed.
  bool records_samples = false;  // This start trains, and so will hold the run folder.
};

// The values that the layers add up to, and which of them the user chose.
struct Configuration {
  Config values;
  std::map<std::string, std::string> origins;  // by key; the schema's and the preset's values have none
  Choices choices;                             // what it was validated against
  Config preset;                               // the values before the user's layers
  ResumeInfo resume;
  bool is_trial = false;  // of a search, whose other trials may give a setting its effect

  bool given(std::string_view name) const { return origins.contains(find_setting(name).key()); }
  // Whether the user expects an effect of it. A params.yaml gives every setting, so from a file only a value
  // counts that is neither the schema's nor the preset's.
  bool chosen(const Setting& setting) const;
  // Returns the entries that a setting of `choices` selects: its own, and then those that parameter groups
  // name.
  std::vector<const Choice*> entries(const std::string& flag) const;
  // Where the user set it, or else its flag.
  std::string origin(std::string_view name) const;
  // Unless it `holds`, throws bad input that says where `setting` was set.
  void require(bool holds, std::string_view setting, std::string_view problem) const;
};

// Defaults, then the preset that is named, then what is `given`, in order. Validates the result.
Configuration resolve_layers(const Assignments& given, Choices choices);

// Reads a file that lists every setting, such as a run's params.yaml. No preset applies, and nothing is
// validated.
Config read_config(const std::filesystem::path& file);

// To and from a manifest. A setting that is newer than the manifest takes its default.
std::map<std::string, std::string> to_texts(const Config& config);
Config from_texts(const std::map<std::string, std::string>& texts);

}  // namespace lockstep
