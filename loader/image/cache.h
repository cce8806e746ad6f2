#pragma once

#include <atomic>

#include "base/files.h"
#include "loader/image/framing.h"

namespace lockstep {

// Caches decoded, shrunk images in a sparse file with a slot for each, filled on first use. Threads and
// processes share it without locks: two writers of a slot write the same bytes, and a reader treats a slot
// with a wrong checksum as empty. That also covers a crash, and a source file that has changed.
class ImageCache {
 public:
  ImageCache(fs::path path, int shorter_side);

  // `stamp` is the source file's stamp. On a miss, `decode` must return the whole image.
  ImageView fetch(std::int64_t id, std::uint64_t stamp, Pixels& storage,
                  const std::function<Patch(Pixels&)>& decode) const;

 private:
  ImageShape shrunk_shape(const Patch& whole) const;

  fs::path path_;
  int side_;
  std::size_t slot_bytes_;
  Descriptor file_;
  mutable std::atomic<bool> full_{false};
};

}  // namespace lockstep
