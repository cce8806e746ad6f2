#include "proto/schema.h"

#include <algorithm>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"
#include "proto/foreign.h"
#include "proto/param_groups.h"
#include "proto/scalars.h"

namespace lockstep {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::string checked_choice(const std::string& word, const Setting& setting) {
  const std::string& choices = setting.about().choices();
  if (choices.empty()) return setting.about().registered() ? to_lower(word) : word;
  const auto valid = split(choices, " ");
  std::string lower = to_lower(word);
  if (std::ranges::count(valid, lower) > 0) return lower;
  // YAML 1.1 reads on and off as true and false, and writes them back so.
  for (const char* spellings : {"on true yes 1", "off false no 0"}) {
    const auto alike = split(spellings, " ");
    const auto listed = std::ranges::find_first_of(valid, alike);
    if (listed != valid.end() && std::ranges::count(alike, lower) > 0) return *listed;
  }
  refuse_foreign(setting.flag() + "=" + lower, "'" + word + "'");
  throw bad_input("{}", unknown_name("value", word, valid));
}

}  // namespace

Setting::Setting(const FieldDescriptor* section, const FieldDescriptor* field)
    : section_(section),
      field_(field),
      key_(fmt::format("{}.{}", section->name(), field->name())),
      flags_(split(about().flags().empty() ? field->name() : about().flags(), " ")) {}

const About& Setting::about() const { return field_->options().GetExtension(lockstep::about); }
bool Setting::is_list() const { return field_->is_repeated(); }
bool Setting::is_groups() const { return field_->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE; }
bool Setting::is_integer() const {
  return field_->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_INT64;
}

void Setting::copy(const Config& from, Config& to) const {
  Config source = from;
  google::protobuf::Message* section = Config::GetReflection()->MutableMessage(&to, section_);
  section->GetReflection()->SwapFields(section, Config::GetReflection()->MutableMessage(&source, section_),
                                       {field_});
}

bool Setting::is_switch() const { return field_->cpp_type() == FieldDescriptor::CPPTYPE_BOOL; }

std::string Setting::type_name() const {
  if (!about().choices().empty()) return fmt::format("{}", fmt::join(split(about().choices(), " "), "|"));
  const std::string suffix = is_list() && !about().per_member() ? " list" : "";
  switch (field_->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL: return "switch";
    case FieldDescriptor::CPPTYPE_INT64: return "integer" + suffix;
    case FieldDescriptor::CPPTYPE_DOUBLE: return "number" + suffix;
    case FieldDescriptor::CPPTYPE_MESSAGE: return "map" + suffix;
    default: return "text" + suffix;
  }
}

void Setting::assign(Config& config, const std::vector<std::string>& words) const {
  if (!is_list() && words.size() != 1) throw bad_input("expected one value, not {}", words.size());
  Message& section = *Config::GetReflection()->MutableMessage(&config, section_);
  section.GetReflection()->ClearField(&section, field_);
  for (const std::string& word : words) store(section, checked_choice(word, *this));
}

void Setting::store(Message& section, const std::string& word) const {
  const auto& fields = *section.GetReflection();
  switch (field_->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL: fields.SetBool(&section, field_, parse_switch(word)); break;
    case FieldDescriptor::CPPTYPE_INT64: {
      const std::int64_t value = parse_whole(word);
      check_range(static_cast<double>(value), about().range());
      is_list() ? fields.AddInt64(&section, field_, value) : fields.SetInt64(&section, field_, value);
      break;
    }
    case FieldDescriptor::CPPTYPE_DOUBLE: {
      const double value = parse_real(word);
      check_range(value, about().range());
      is_list() ? fields.AddDouble(&section, field_, value) : fields.SetDouble(&section, field_, value);
      break;
    }
    case FieldDescriptor::CPPTYPE_MESSAGE:
      fields.AddMessage(&section, field_)->CopyFrom(parse_group(word));
      break;
    default: is_list() ? fields.AddString(&section, field_, word) : fields.SetString(&section, field_, word);
  }
}

std::string Setting::element_text(const Message& section, int index) const {
  const auto& fields = *section.GetReflection();
  switch (field_->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL: return fields.GetBool(section, field_) ? "true" : "false";
    case FieldDescriptor::CPPTYPE_INT64:
      return std::to_string(is_list() ? fields.GetRepeatedInt64(section, field_, index)
                                      : fields.GetInt64(section, field_));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return real_text(is_list() ? fields.GetRepeatedDouble(section, field_, index)
                                 : fields.GetDouble(section, field_));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return group_text(static_cast<const ParamGroup&>(fields.GetRepeatedMessage(section, field_, index)));
    default:
      return string_text(is_list() ? fields.GetRepeatedString(section, field_, index)
                                   : fields.GetString(section, field_));
  }
}

std::string Setting::text(const Config& config) const {
  const Message& section = Config::GetReflection()->GetMessage(config, section_);
  if (!is_list()) return element_text(section, 0);
  std::vector<std::string> elements(section.GetReflection()->FieldSize(section, field_));
  for (int i = 0; std::string& element : elements) element = element_text(section, i++);
  if (elements.size() == 1 && about().per_member()) return elements.front();
  return fmt::format("[{}]", fmt::join(elements, ", "));
}

std::string Setting::word_for_nothing() const {
  return is_switch() ? "false" : field_->cpp_type() == FieldDescriptor::CPPTYPE_STRING ? "" : "0";
}

std::string Setting::word(const Config& config) const {
  const Message& section = Config::GetReflection()->GetMessage(config, section_);
  return section.GetReflection()->GetString(section, field_);
}

const std::vector<Setting>& all_settings() {
  static const std::vector<Setting> kSettings = [] {
    std::vector<Setting> settings;
    for (int s = 0; s < Config::descriptor()->field_count(); ++s) {
      const FieldDescriptor* section = Config::descriptor()->field(s);
      for (int f = 0; f < section->message_type()->field_count(); ++f) {
        settings.emplace_back(section, section->message_type()->field(f));
      }
    }
    return settings;
  }();
  return kSettings;
}

const Setting& find_setting(std::string_view name) {
  std::string wanted(name);
  std::ranges::replace(wanted, '-', '_');
  std::vector<std::string> flags;
  for (const Setting& setting : all_settings()) {
    if (setting.key() == wanted) return setting;
    for (const std::string& flag : setting.flags()) {
      if (flag == wanted || setting.key().substr(0, setting.key().find('.') + 1) + flag == wanted)
        return setting;
      flags.push_back(flag);
    }
  }
  // The suggestion goes by the last part alone, so that a key in the wrong section finds the right one.
  const std::string last_part = wanted.substr(wanted.rfind('.') + 1);
  refuse_foreign(last_part, fmt::format("'{}'", name));
  const Setting& nearest = find_setting(nearest_name(last_part, flags));
  throw bad_input("unknown key '{}'; did you mean '{}'?", name, nearest.key());
}

Config default_config() {
  Config config;
  for (const Setting& setting : all_settings()) {
    if (!setting.about().initial().empty()) setting.assign(config, split(setting.about().initial(), ","));
  }
  return config;
}

std::string to_yaml(const Config& config) {
  std::string yaml;
  std::string section;
  for (const Setting& setting : all_settings()) {
    const auto parts = split(setting.key(), ".");
    if (std::exchange(section, parts[0]) != parts[0]) yaml += section + ":\n";
    yaml += fmt::format("  {}: {}\n", parts[1], setting.text(config));
  }
  return yaml;
}

}  // namespace lockstep
