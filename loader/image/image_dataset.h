#pragma once

#include <memory>

#include "loader/dataset.h"
#include "loader/image/source.h"
#include "loader/image/transforms.h"

namespace lockstep {

struct Augmentation {
  std::int64_t seed = 0;
  int padding = 0;
  bool flip = false;

  bool any() const { return padding > 0 || flip; }
  Jitter draw(SampleKey key) const;
};

// Square images in the model's shape, and their labels.
class ImageDataset : public Dataset {
 public:
  enum class Delivery : std::uint8_t {
    kPixels,  // uint8 [side, side, channels]
    kPlans,  // int64 {image, dy, dx, mirror}, for a device that holds the plain images and applies the jitter
  };

  ImageDataset(std::shared_ptr<const ImageSource> source, ImageShape shape, Augmentation augmentation,
               Delivery delivery);

  std::int64_t size() const override { return source_->size(); }
  std::vector<Field> fields() const override;
  std::string fingerprint() const override { return source_->fingerprint(); }
  bool decodes() const override { return delivery_ == Delivery::kPixels && source_->decodes(); }
  void read(SampleKey key, std::span<std::byte* const> places) const override;

  void read_image(std::int64_t id, Jitter jitter, std::uint8_t* out) const;

 private:
  std::shared_ptr<const ImageSource> source_;
  ImageShape shape_;
  Augmentation augmentation_;
  Delivery delivery_;
};

}  // namespace lockstep
