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
  std::optional<Crop> random_crop;  // A random crop replaces the centre crop.
  PhotometricAugment photometric;   // This applies only to uint8 images.
  // Padding repeats the edge where a target covers the image, since a mask has no value for padding.
  bool repeats_edge = false;

  bool jitters() const { return padding > 0 || flip; }
  bool moves_pixels() const { return jitters() || random_crop || photometric.trivial_augment; }
  // Draws a sample's jitter and, for a random crop, a function from the image's size to its window.
  std::pair<Jitter, std::function<Window(ImageShape)>> draw(SampleKey key) const;
};

// Gives square images in the model's shape, and their targets. With more targets than images, images repeat.
class ImageDataset : public Dataset {
 public:
  enum class Delivery : std::uint8_t {
    kPixels,  // uint8 [side, side, channels]
    kPlans,   // int64 {image, dy, dx, mirror}; the device holds the plain images and applies the jitter.
  };

  struct Options {
    ImageShape shape;
    int resize_to;  // The shorter side is resized to this before the centre crop.
    Augmentation augmentation;
    Delivery delivery = Delivery::kPixels;
    // Unless this is 0, a sample stacks this many consecutive images, all augmented alike.
    std::int64_t frames = 0;
    // Targets that cover the image move with it. Every image must then have the size `stored`.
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

  // Reads an image without augmentation.
  void read_plain(std::int64_t image, std::uint8_t* out) const;

 private:
  void render(std::int64_t image, const Framing& framing, Jitter jitter, std::uint8_t* out) const;
  Framing centred() const;

  std::shared_ptr<const ImageSource> source_;
  Column targets_;
  Options options_;
};

// Augments arrays whose first column holds images of any type and size. The images keep their size and range.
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
