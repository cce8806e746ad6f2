#pragma once

#include <functional>

#include "base/random.h"
#include "loader/image/image.h"

// Which part of an image a sample shows. The geometry is torchvision's.
namespace lockstep {

// A stretch of one axis, in pixels.
struct Interval {
  double begin;
  double length;

  double end() const { return begin + length; }
};

struct Window {
  Interval rows;
  Interval columns;
  // A crop that comes before the resize hides the pixels around it from the filter.
  bool cropped_first = false;
};

// Lets a decoder skip what the sample won't show, once it has read the image's size.
struct Framing {
  std::function<Window(ImageShape)> choose;
  int side;  // the window's shorter side needs no more pixels than this
};

// Pixels that cover a window, and the window in their coordinates.
struct Patch {
  ImageView image;
  Window window;
};

Window whole_image(ImageShape image);

// Resize(shorter_side), then CenterCrop(side).
Window centre_crop(ImageShape image, int shorter_side, int side);

struct Bounds {
  double low;
  double high;
};

// RandomResizedCrop: `area` is a fraction of the image's, and `ratio` is width over height.
Window random_crop(ImageShape image, Bounds area, Bounds ratio, Random& random);

}  // namespace lockstep
