#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace lockstep {

// Computes XXH3-64 over everything added. It detects accidents, not forgeries.
class Checksum {
 public:
  Checksum();

  Checksum& add(std::string_view bytes);
  std::uint64_t value() const;
  std::string hex() const;

 private:
  struct Free {
    void operator()(XXH3_state_s* state) const;
  };
  std::unique_ptr<XXH3_state_s, Free> state_;
};

}  // namespace lockstep
