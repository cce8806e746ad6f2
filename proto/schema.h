#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "proto/config.pb.h"

namespace lockstep {

// A Setting is one field of config.proto, and converts its value to and from text.
class Setting {
 public:
  Setting(const google::protobuf::FieldDescriptor* section, const google::protobuf::FieldDescriptor* field);

  const std::string& key() const { return key_; }                   // such as "trainer.num_epochs"
  const std::vector<std::string>& flags() const { return flags_; }  // such as "num_epochs", "epochs"
  const std::string& flag() const { return flags_.front(); }
  const About& about() const;
  bool is_list() const;
  bool is_groups() const;  // Returns whether the setting is a list of ParamGroup.
  bool is_switch() const;
  bool is_integer() const;
  std::string type_name() const;

  // Parses and checks `words`, and stores them in `config`. A setting that is not a list takes exactly one.
  void assign(Config& config, const std::vector<std::string>& words) const;
  void copy(const Config& from, Config& to) const;
  // Returns the zero value of the setting's type: "false", "0" or "".
  std::string word_for_nothing() const;
  // Returns the setting's value as YAML.
  std::string text(const Config& config) const;
  // Returns the value of a setting that is a single string, without quotes.
  std::string word(const Config& config) const;

 private:
  void store(google::protobuf::Message& section, const std::string& word) const;
  std::string element_text(const google::protobuf::Message& section, int index) const;

  const google::protobuf::FieldDescriptor* section_;
  const google::protobuf::FieldDescriptor* field_;
  std::string key_;
  std::vector<std::string> flags_;
};

const std::vector<Setting>& all_settings();

// Finds a setting by key or by flag, treating - and _ alike. Throws bad input that names the nearest one.
const Setting& find_setting(std::string_view name);

Config default_config();

std::string to_yaml(const Config& config);

}  // namespace lockstep
