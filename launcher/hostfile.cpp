#include "launcher/hostfile.h"

#include <strings.h>

#include <algorithm>
#include <regex>
#include <span>

#include "base/error.h"
#include "base/names.h"
#include "base/network.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr int kMaxCount = 65535;
constexpr std::int64_t kMaxEntries = 16384;
constexpr std::size_t kMaxLineLength = 1024;

// Comments become spaces, so that lines keep their numbers.
std::string without_comments(std::string_view original, std::string_view source) {
  std::string text(original);
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    const bool block = rest.starts_with("/*");
    if (!block && !rest.starts_with('#') && !rest.starts_with("//")) continue;
    const std::size_t close = block ? rest.find("*/", 2) : rest.find('\n');
    if (block && close == std::string_view::npos) {
      throw bad_input("{}:{}: this comment is never closed", source,
                      1 + std::ranges::count(original.substr(0, at), '\n'));
    }
    for (char& c : std::span(text).subspan(at, block ? close + 2 : std::min(close, rest.size())))
      c = c == '\n' ? c : ' ';
  }
  return text;
}

int parse_count(std::string_view text, std::string_view what) {
  const int count = parse_number<int>(text).value_or(0);
  if (count < 1 || count > kMaxCount)
    throw bad_input("{} must be a whole number from 1 to {}, not '{}'", what, kMaxCount, text);
  return count;
}

// A name reaches ssh's command line, where one that starts with '-' would be an option.
std::string checked_name(std::string_view name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' || c == ':';
  };
  if (name.empty() || name.starts_with('-') || !std::ranges::all_of(name, allowed))
    throw bad_input("'{}' is not a valid host or user name", name);
  return std::string(name);
}

// Parses [user@]name[:slots]. A name with several colons is an IPv6 address.
Host parse_name(std::string_view word, std::optional<int> slots_of_bare) {
  Host host{.slots = slots_of_bare};
  if (const std::size_t at = word.find('@'); at != std::string_view::npos) {
    host.user = checked_name(word.substr(0, at));
    word.remove_prefix(at + 1);
  }
  if (std::ranges::count(word, ':') == 1) {
    const std::string_view count = word.substr(word.find(':') + 1);
    host.slots =
        count == "*" || count == "auto" ? std::nullopt : std::optional(parse_count(count, "the slot count"));
    word = word.substr(0, word.find(':'));
  }
  host.name = checked_name(word);
  return host;
}

void set_key(Host& host, const std::string& word) {
  const std::size_t equals = word.find('=');
  if (equals == std::string::npos)
    throw bad_input(
        "expected key=value after the host, not '{}'; write one host per line, as in 'name slots=4'", word);
  const std::string key = to_lower(word.substr(0, equals));
  const std::string value = word.substr(equals + 1);
  static const std::regex kSlots("slots|cpu|count");
  static const std::regex kMaximum("max[-_](slots|cpu|count)|(slots|cpu|count)[-_]max");
  static const std::regex kUser("user[-_]?name");
  if (std::regex_match(key, kSlots)) {
    if (host.slots) throw bad_input("the slot count is given twice");
    host.slots = parse_count(value, key);
  } else if (std::regex_match(key, kMaximum)) {
    host.max_slots = parse_count(value, key);
  } else if (std::regex_match(key, kUser)) {
    host.user = checked_name(value);
  } else if (key == "port") {
    host.port = parse_count(value, key);
  } else {
    throw bad_input("{}", unknown_name("key", key, {"slots", "max_slots", "username", "port"}));
  }
}

Host* find_same(Hosts& hosts, const std::string& name) {
  const bool local = is_local(name);
  const auto found = std::ranges::find_if(hosts, [&](const Host& host) {
    return ::strcasecmp(host.name.c_str(), name.c_str()) == 0 || (local && is_local(host.name));
  });
  return found == hosts.end() ? nullptr : &*found;
}

void add_line(Hosts& hosts, const std::string& line) {
  if (line.size() > kMaxLineLength) throw bad_input("the line is longer than {} characters", kMaxLineLength);
  static const std::regex kLooseSign(R"([ \t]*=[ \t]*)");
  const auto words = split(std::regex_replace(line, kLooseSign, "="), " \t");
  if (words.empty()) return;
  if (words[0].starts_with('^')) {
    std::erase_if(hosts, [&](const Host& host) { return host.name == words[0].substr(1); });
    return;
  }
  Host host = parse_name(words[0], std::nullopt);
  for (std::size_t i = 1; i < words.size(); ++i) set_key(host, words[i]);
  if (!host.slots) host.slots = host.max_slots;
  if (host.max_slots && host.max_slots < host.slots) throw bad_input("max_slots is below slots");

  Host* earlier = find_same(hosts, host.name);
  if (earlier == nullptr) {
    hosts.push_back(host);
  } else if (host.slots) {
    throw bad_input("{} was listed before, so it can't take a slot count here", host.name);
  } else {
    earlier->slots = earlier->slots.value_or(1) + 1;
  }
}

}  // namespace

Hosts parse_hostfile(std::string_view text, std::string_view source) {
  Hosts hosts;
  std::int64_t entries = 0;
  for_each_line(without_comments(text, source), source, [&](std::string_view line) {
    if (trim(line).empty()) return;
    if (++entries > kMaxEntries) throw bad_input("there are more than {} entries", kMaxEntries);
    add_line(hosts, std::string(trim(line)));
  });
  if (hosts.empty()) throw bad_input("{} lists no host", source);
  return hosts;
}

Hosts parse_host_list(std::string_view list, std::string_view source, std::optional<int> slots_of_bare) {
  Hosts hosts;
  try {
    for (const std::string& word : split(list, ", ")) {
      const Host host = parse_name(word, slots_of_bare);
      if (Host* earlier = find_same(hosts, host.name)) {
        earlier->slots = earlier->slots.value_or(1) + host.slots.value_or(1);
      } else {
        hosts.push_back(host);
      }
    }
  } catch (const Error& error) {
    throw bad_input("{}: {}", source, error.what());
  }
  if (hosts.empty()) throw bad_input("{} lists no host", source);
  return hosts;
}

Hosts parse_rankfile(std::string_view text, std::string_view source) {
  static const std::regex kEntry(R"(\s*rank\s+\d+\s*=\s*(\S+).*)");
  std::string names;
  for_each_line(without_comments(text, source), source, [&](std::string_view line) {
    std::match_results<std::string_view::const_iterator> found;
    if (line.size() <= kMaxLineLength && std::regex_match(line.begin(), line.end(), found, kEntry))
      names += found.str(1) + ",";
  });
  return parse_host_list(names, source, 1);
}

std::string to_hostfile(const Hosts& hosts) {
  std::string text;
  for (const Host& host : hosts) {
    text += host.user.empty() || host.user.find('.') != std::string::npos ? host.name
                                                                          : host.user + "@" + host.name;
    if (host.slots) text += fmt::format(" slots={}", *host.slots);
    if (host.port) text += fmt::format(" port={}", *host.port);
    text += '\n';
  }
  return text;
}

bool is_local(std::string_view name) {
  const std::string this_host = to_lower(host_name());
  const std::string lower = to_lower(name);
  if (lower == "localhost" || lower == "::1" || lower == this_host || this_host.starts_with(lower + ".") ||
      lower.starts_with(this_host + "."))
    return true;
  const bool numeric = !name.empty() && std::isdigit(static_cast<unsigned char>(name.front())) != 0;
  return numeric && std::ranges::count(network_interfaces(), lower, &Interface::address) > 0;
}

}  // namespace lockstep
