#include "loader/image/source.h"

#include <algorithm>

#include "loader/image/decode.h"

namespace lockstep {
namespace {

bool is_channel_count(std::int64_t extent) { return extent == 1 || extent == 3; }

Array channels_last(Array array) {
  if (array.shape.size() == 3) {
    array.shape.push_back(1);
    array.strides.push_back(1);
  } else if (!is_channel_count(array.shape[3])) {
    for (Shape* list : {&array.shape, &array.strides})
      std::rotate(list->begin() + 1, list->begin() + 2, list->end());
  }
  checked_shape(array.shape[1], array.shape[2], 1);
  return array;
}

}  // namespace

bool ImageArray::fits(const Array& array) {
  const Shape& shape = array.shape;
  return array.type == Element::kUint8 &&
         (shape.size() == 3 ||
          (shape.size() == 4 && (is_channel_count(shape[1]) || is_channel_count(shape[3]))));
}

ImageArray::ImageArray(Array array)
    : images_{"image", channels_last(std::move(array))},
      packed_(images_.values.strides == row_major_strides(images_.values.shape)) {}

ImageArray::ImageArray(ImageShape shape, Pixels pixels)
    : ImageArray(array_of(Element::kUint8, std::move(pixels), {shape.height, shape.width, shape.channels})) {}

ImageShape ImageArray::shape() const {
  const Shape& all = images_.values.shape;
  return {static_cast<int>(all[1]), static_cast<int>(all[2]), static_cast<int>(all[3])};
}

Patch ImageArray::read(std::int64_t id, const Framing& framing, Pixels& scratch) const {
  const Array& array = images_.values;
  const ImageShape shape = this->shape();
  if (packed_)
    return {{shape, reinterpret_cast<const std::uint8_t*>(array.bytes.data()) + (id * shape.bytes())},
            framing.choose(shape)};
  scratch.resize(shape.bytes());
  array.read_row(id, scratch.data());
  return {{shape, scratch.data()}, framing.choose(shape)};
}

}  // namespace lockstep
