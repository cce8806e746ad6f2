#pragma once

#include <span>
#include <string_view>

namespace lockstep {

struct Preset {
  std::string_view name;
  std::string_view summary;
  std::string_view yaml;
};

std::span<const Preset> presets();

}  // namespace lockstep
