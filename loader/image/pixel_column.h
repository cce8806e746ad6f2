#pragma once

#include <optional>

#include "loader/columns.h"
#include "loader/image/framing.h"
#include "loader/image/transforms.h"

namespace lockstep {

// Says how a sample's numbers form an image: [H, W], [C, H, W] or [H, W, C].
struct Planes {
  ImageShape shape;
  bool channels_last = false;
};

// Assumes channels last if there are at most four, and fewer than rows. Returns nothing unless 2-D or 3-D.
std::optional<Planes> planes_of(const Shape& sample);
// Returns the layout in which a target covers `image`, at its size or a usual multiple or fraction of it.
std::optional<Planes> planes_over(const Shape& target, ImageShape image);

// A shot is what one sample shows of its image.
struct Shot {
  ImageShape stored;
  Window window;  // in pixels of the stored image
  ImageShape shown;
  Jitter jitter;  // in pixels of the shown image
};

// Crops, resizes and mirrors the rows of a column of images, masks or other maps. Real numbers are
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
  int height_;  // read() gives maps of this height and width.
  int width_;
};

}  // namespace lockstep
