#pragma once

#include <chrono>

namespace lockstep {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline Seconds since(Clock::time_point start) { return Clock::now() - start; }

inline double unix_time() { return Seconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

}  // namespace lockstep
