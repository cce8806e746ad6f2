#pragma once

#include <c10/core/DeviceType.h>

#include <string_view>

namespace lockstep {

// Enables mixed precision on this thread for the object's lifetime. `dtype` is bfloat16, float16 or none.
class Autocast {
 public:
  Autocast(c10::DeviceType device, std::string_view dtype);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_;
};

}  // namespace lockstep
