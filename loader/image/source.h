#pragma once

#include <string>

#include "loader/columns.h"
#include "loader/image/framing.h"

namespace lockstep {

// Provides images as they are stored, at any size.
class ImageSource {
 public:
  virtual ~ImageSource() = default;

  virtual std::int64_t size() const = 0;
  // The result points into the source or into `scratch`.
  virtual Patch read(std::int64_t id, const Framing& framing, Pixels& scratch) const = 0;
  virtual void add_to(Checksum& checksum) const = 0;
  // Adds the images' contents to the checksum, as Dataset::add_contents() does.
  virtual void add_contents(Checksum& checksum) const = 0;
  // Returns whether the images seem to be 16-bit, with values so small that the upper 8 bits say little.
  virtual bool loses_its_range() const { return false; }
  virtual bool decodes() const { return false; }
  // Returns whether each image is an encoded file, so that Decoding applies.
  virtual bool has_files() const { return false; }
  virtual std::string file_of(std::int64_t /*id*/) const { return {}; }
};

// Reads images from a uint8 array of [N, H, W], [N, H, W, C] or [N, C, H, W], where C is 1 or 3.
class ImageArray : public ImageSource {
 public:
  static bool fits(const Array& array);

  explicit ImageArray(Array array);
  ImageArray(ImageShape shape, Pixels pixels);

  std::int64_t size() const override { return images_.size(); }
  ImageShape shape() const;
  Patch read(std::int64_t id, const Framing& framing, Pixels& scratch) const override;
  void add_to(Checksum& checksum) const override { images_.add_to(checksum); }
  void add_contents(Checksum& checksum) const override { images_.add_contents(checksum); }

 private:
  Column images_;  // [N, H, W, C]
  bool packed_;
};

}  // namespace lockstep
