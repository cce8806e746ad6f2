#include "worker/core/assets.h"

#include "base/checksum.h"

namespace lockstep {

std::string fingerprint_of(const Assets& assets) {
  Checksum checksum;
  for (const auto& [name, text] : assets) checksum.add(name).add(text);
  return assets.empty() ? "" : checksum.hex();
}

}  // namespace lockstep
