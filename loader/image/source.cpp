#include "loader/image/source.h"

#include <span>
#include <utility>

#include "base/checksum.h"
#include "base/files.h"

namespace lockstep {

ImageArray::ImageArray(ImageShape shape, Pixels pixels, std::vector<std::int32_t> labels,
                       std::int64_t classes)
    : shape_(shape), pixels_(std::move(pixels)), labels_(std::move(labels)), classes_(classes) {}

ImageView ImageArray::image(std::int64_t id, Pixels& /*scratch*/) const {
  return {shape_, pixels_.data() + ((id % distinct_images()) * shape_.bytes())};
}

std::string ImageArray::fingerprint() const {
  return Checksum().add(bytes_of(std::span(pixels_))).add(bytes_of(std::span(labels_))).hex();
}

std::int64_t ImageArray::distinct_images() const {
  return static_cast<std::int64_t>(pixels_.size() / shape_.bytes());
}

}  // namespace lockstep
