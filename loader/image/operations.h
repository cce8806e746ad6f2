#pragma once

#include <array>

#include "loader/image/image.h"

// These are torchvision's operators on uint8 images, in place. Each rounds as its tensor version does.
namespace lockstep {

// A canvas is a writable image with the layout of an ImageView.
struct Canvas {
  ImageShape shape;
  std::uint8_t* pixels;
};

// A factor of 1 changes nothing.
void adjust_brightness(Canvas image, double factor);
void adjust_contrast(Canvas image, double factor);
void adjust_saturation(Canvas image, double factor);
void adjust_sharpness(Canvas image, double factor);
// `turn` is a fraction of the colour wheel.
void adjust_hue(Canvas image, double turn);

void posterize(Canvas image, int bits);
void solarize(Canvas image, double threshold);
void autocontrast(Canvas image);
void equalize(Canvas image);

// out(x, y) = image(m0 x + m1 y + m2, m3 x + m4 y + m5), measured from the centre. It takes the nearest
// pixel, and black outside the image.
void warp(Canvas image, const std::array<double, 6>& m);

}  // namespace lockstep
