#pragma once

#include <optional>

#include "loader/columns.h"
#include "loader/image/framing.h"
#include "loader/image/transforms.h"

namespace lockstep {

// How a sample's numbers form an image: [H, W], [C, H, W], or [H, W, C].
struct Planes {
  ImageShape shape;
  bool channels_last = false;
};

// Channels are taken to come last if there are at most four, and fewer than rows. Empty for another rank.
std::optional<Planes> planes_of(const Shape& sample);
// The layout in which a target covers `image` pixel for pixel, or at a usual multiple or fraction of its
// size.
std::optional<Planes> planes_over(const Shape& target, ImageShape image);

// What one sample shows of its image.
struct Shot {
  ImageShape stored;
  Window window;  // in the stored image
  ImageShape shown;
  Jitter jitter;  // in the shown one
};

// A column of images, masks or other maps, whose rows can be cropped, resized and mirrored. Real numbers are
// interpolated bilinearly, and integers take the nearest pixel.
class PixelColumn {
 public:
  PixelColumn(Column column, Planes planes, int height, int width)
      : column_(std::move(column)), planes_(planes), height_(height), width_(width) {}

  Field field() const;
  void read(std::int64_t id, const Shot& shot, std::byte* place) const;

 private:
  template <typename T>
  void resample(std::int64_t id, const Shot& shot, T* out) const;

  Column column_;
  Planes planes_;
  int height_;  // of what read() gives
  int width_;
};

}  // namespace lockstep
