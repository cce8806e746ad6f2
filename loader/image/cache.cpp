#include "loader/image/cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/checksum.h"
#include "base/error.h"
#include "base/log.h"
#include "loader/image/resize.h"

namespace lockstep {
namespace {

constexpr std::size_t kPageBytes = 4096;
// A slot holds an image of this aspect ratio at full size; longer ones shrink further.
constexpr std::size_t kMaxAspect = 4;

struct SlotHeader {
  std::uint64_t checksum;  // The checksum covers the stamp, the shape and the pixels.
  ImageShape shape;
  std::int32_t unused;
};

std::uint64_t checksum_of(std::uint64_t stamp, ImageView image) {
  return Checksum()
      .add(bytes_of(std::span(&stamp, 1)))
      .add(bytes_of(std::span(&image.shape, 1)))
      .add(bytes_of(std::span(image.pixels, image.shape.bytes())))
      .value();
}

}  // namespace

ImageCache::ImageCache(fs::path path, int shorter_side)
    : path_(std::move(path)),
      side_(shorter_side),
      slot_bytes_(
          (((sizeof(SlotHeader) + (kMaxAspect * ImageShape{side_, side_, 3}.bytes())) / kPageBytes) + 1) *
          kPageBytes) {
  make_folder(path_.parent_path());
  file_ = Descriptor(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!file_)
    throw failure("cannot open the cache {}: {}; choose a --cache_dir", path_.string(), describe_errno());
}

ImageShape ImageCache::shrunk_shape(const Patch& whole) const {
  const double height = whole.window.rows.length;
  const double width = whole.window.columns.length;
  const double scale =
      std::min({1.0, side_ / std::min(height, width), side_ * std::sqrt(kMaxAspect / (height * width))});
  const auto scaled = [&](double extent, double other) {
    // Sizes round down, as in torchvision's Resize. The other side is at least 1, however thin the image.
    const double most = static_cast<double>(kMaxAspect) * side_ * side_ / std::max(1.0, other * scale);
    return static_cast<int>(std::max(1.0, std::min(extent * scale, most) + 1e-9));
  };
  return {scaled(height, width), scaled(width, height), whole.image.shape.channels};
}

ImageView ImageCache::fetch(std::int64_t id, std::uint64_t stamp, Pixels& storage,
                            const std::function<Patch(Pixels&)>& decode) const {
  const auto slot = static_cast<off_t>(id * slot_bytes_);
  storage.resize(slot_bytes_);
  std::uint8_t* pixels = storage.data() + sizeof(SlotHeader);

  SlotHeader header{};
  if (::pread(file_.get(), &header, sizeof header, slot) == sizeof header) {
    const std::size_t bytes = header.shape.bytes();
    if (bytes > 0 && bytes <= slot_bytes_ - sizeof header &&
        std::cmp_equal(::pread(file_.get(), pixels, bytes, slot + off_t{sizeof header}), bytes) &&
        header.checksum == checksum_of(stamp, {header.shape, pixels})) {
      return {header.shape, pixels};
    }
  }

  thread_local Pixels decoded;
  const Patch whole = decode(decoded);
  const ImageView image{shrunk_shape(whole), pixels};
  resize(whole, image.shape.height, image.shape.width, false, pixels);
  header = {checksum_of(stamp, image), image.shape, 0};
  std::memcpy(storage.data(), &header, sizeof header);
  // After a short write the slot stays empty, and the next write says why.
  if (!full_ && ::pwrite(file_.get(), storage.data(), sizeof header + image.shape.bytes(), slot) < 0 &&
      !full_.exchange(true)) {
    log::warn(
        "cannot write the cache {}: {}; the other images are decoded each time, unless you choose a larger "
        "--cache_dir",
        path_.string(), describe_errno());
  }
  return image;
}

}  // namespace lockstep
