#pragma once

#include "base/random.h"
#include "loader/points/cloud.h"
#include "loader/points/layouts.h"

namespace lockstep {

// A sample is float32 [points, 3], drawn with replacement, centred and scaled into the unit sphere. Its
// target is its category. For segmentation, the target is each point's part, and a third field holds the
// [begin, end) range of its category's parts.
class Shapes : public Dataset {
 public:
  struct Options {
    std::int64_t points;
    std::int64_t seed;
    bool augment;                     // Augmentation rotates about the y axis, and adds jitter.
    std::vector<std::int64_t> parts;  // For segmentation, this has each category's part count.
    std::int64_t noise_samples = 0;   // Unless this is 0, this many noise samples replace the list.
  };

  Shapes(ShapeList list, Options options);

  std::int64_t size() const override;
  std::vector<Field> fields() const override;
  std::string fingerprint() const override;
  void add_contents(Checksum& checksum) const override;
  bool decodes() const override { return true; }
  void read(SampleKey key, std::span<std::byte* const> places) const override;

 private:
  struct Loaded {
    Cloud cloud;
    std::vector<std::int32_t> parts;
    std::int64_t category;
  };

  Loaded load(std::int64_t id) const;
  Loaded noise(std::int64_t id) const;

  ShapeList list_;
  Options options_;
};

}  // namespace lockstep
