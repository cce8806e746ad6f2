#include <algorithm>

#include "collectives/back_end.h"

namespace lockstep::testing {

BackEnd::BackEnd(Seconds /*timeout*/) {}
BackEnd::~BackEnd() = default;

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): the other definition uses the stream.
void BackEnd::copy(void* to, const void* from, std::size_t bytes) const {
  std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
}

void BackEnd::finish() {}

}  // namespace lockstep::testing
