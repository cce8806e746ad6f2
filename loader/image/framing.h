#pragma once

#include <functional>

#include "base/random.h"
#include "loader/image/image.h"

// These types and functions choose which part of an image a sample shows, with torchvision's geometry.
namespace lockstep {

// An interval lies along one axis, and is measured in pixels.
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
  int side;  // The window's shorter side needs no more pixels than this.
};

// A patch holds the pixels that cover a window, and the window in their coordinates.
struct Patch {
  ImageView image;
  Window window;
};

Window whole_image(ImageShape image);

// Returns the window of Resize(shorter_side) followed by CenterCrop(side).
Window centre_crop(ImageShape image, int shorter_side, int side);

struct Bounds {
  double low;
  double high;
};

// Draws RandomResizedCrop's window. `area` is a fraction of the image's, and `ratio` is width over height.
Window random_crop(ImageShape image, Bounds area, Bounds ratio, Random& random);

}  // namespace lockstep
