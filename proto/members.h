#pragma once

#include <string>
#include <vector>

#include "proto/config.pb.h"

// A list in a per-member setting makes a training array. A solo run is an array of one.
namespace lockstep {

constexpr int kMaxMembers = 1024;

class Setting;

struct MemberList {
  const Setting* setting;
  std::string part;  // the path within param_groups, such as ".2.lr_scale"
  std::vector<std::string> words;
};

// Returns the per-member lists that have more than one value.
std::vector<MemberList> member_lists(const Config& config);
int member_count(const Config& config);

template <typename T>
T member_value(const google::protobuf::RepeatedField<T>& values, int member) {
  return values[values.size() == 1 ? 0 : member];
}

// Returns the settings that tell a member from the others, such as "lr=0.1 momentum=0.9".
std::string describe_member(const Config& config, int member);

// Returns a member's file name: "model.safetensors" in a solo run, and "model-3.safetensors" in an array.
std::string member_file(std::string_view solo_name, int member, int members);

}  // namespace lockstep
