#pragma once

#include <memory>
#include <optional>

#include "loader/dataset.h"
#include "loader/image/photometric.h"
#include "loader/image/pixel_column.h"
#include "loader/image/source.h"
#include "loader/image/transforms.h"

namespace lockstep {

struct Augmentation {
  struct Crop {
    Bounds area;
    Bounds ratio;
  };

  std::int64_t seed = 0;
  int padding = 0;
  bool flip = false;
  std::optional<Crop> random_crop;  // instead of the centre crop
  PhotometricAugment photometric;   // of bytes only
  // Padding repeats the edge where a target covers the image, since a mask has no value for padding.
  bool repeats_edge = false;

  bool jitters() const { return padding > 0 || flip; }
  bool moves_pixels() const { return jitters() || random_crop || photometric.trivial_augment; }
  // One sample's jitter, and how its window follows from its image's size if that is random.
  std::pair<Jitter, std::function<Window(ImageShape)>> draw(SampleKey key) const;
};

// Square images in the model's shape, and their targets. With more targets than images, the images repeat.
class ImageDataset : public Dataset {
 public:
  enum class Delivery : std::uint8_t {
    kPixels,  // uint8 [side, side, channels]
    kPlans,  // int64 {image, dy, dx, mirror}, for a device that holds the plain images and applies the jitter
  };

  struct Options {
    ImageShape shape;
    int resize_to;  // the shorter side before the centre crop
    Augmentation augmentation;
    Delivery delivery = Delivery::kPixels;
    std::int64_t frames = 0;  // unless 0, a sample stacks this many consecutive images, all augmented alike
    // For targets that cover the image, which must then have the size `stored`.
    std::optional<PixelColumn> moving_targets;
    ImageShape stored;
  };

  ImageDataset(std::shared_ptr<const ImageSource> source, Column targets, Options options);

  std::int64_t size() const override { return targets_.size(); }
  std::vector<Field> fields() const override;
  std::string fingerprint() const override;
  void add_contents(Checksum& checksum) const override;
  bool decodes() const override;
  void read(SampleKey key, std::span<std::byte* const> places) const override;
  std::string file_of(std::int64_t id) const override {
    return options_.frames == 0 ? source_->file_of(id % source_->size()) : "";
  }

  // Without augmentation.
  void read_plain(std::int64_t image, std::uint8_t* out) const;

 private:
  void render(std::int64_t image, const Framing& framing, Jitter jitter, std::uint8_t* out) const;
  Framing centred() const;

  std::shared_ptr<const ImageSource> source_;
  Column targets_;
  Options options_;
};

// Arrays whose first column is images of any type and size. They keep their size and their values.
class AugmentedArrays : public ColumnDataset {
 public:
  // `targets` is the layout of the last column, if that covers the image.
  AugmentedArrays(const std::vector<Column>& columns, Planes images, std::optional<Planes> targets,
                  Augmentation augmentation);

  bool decodes() const override { return true; }
  void read(SampleKey key, std::span<std::byte* const> places) const override;

 private:
  std::vector<Column> others_;
  ImageShape shape_;
  std::vector<PixelColumn> moving_;
  Augmentation augmentation_;
};

}  // namespace lockstep
