#pragma once

#include <string>
#include <vector>

#include "loader/image/image.h"

namespace lockstep {

// Labelled images as they are stored, of any size.
class ImageSource {
 public:
  virtual ~ImageSource() = default;

  virtual std::int64_t size() const = 0;
  virtual std::int64_t classes() const = 0;
  virtual std::int64_t label(std::int64_t id) const = 0;
  // The result points into the source or into `scratch`.
  virtual ImageView image(std::int64_t id, Pixels& scratch) const = 0;
  virtual std::string fingerprint() const = 0;
  virtual bool decodes() const = 0;
  // Sample `id` has the image of sample `id % distinct_images()`.
  virtual std::int64_t distinct_images() const { return size(); }
};

// Images of one shape, in memory. With more labels than images, the images repeat.
class ImageArray : public ImageSource {
 public:
  ImageArray(ImageShape shape, Pixels pixels, std::vector<std::int32_t> labels, std::int64_t classes);

  std::int64_t size() const override { return std::ssize(labels_); }
  std::int64_t classes() const override { return classes_; }
  std::int64_t label(std::int64_t id) const override { return labels_[id]; }
  ImageView image(std::int64_t id, Pixels& scratch) const override;
  std::string fingerprint() const override;
  bool decodes() const override { return false; }
  std::int64_t distinct_images() const override;

 private:
  ImageShape shape_;
  Pixels pixels_;
  std::vector<std::int32_t> labels_;
  std::int64_t classes_;
};

}  // namespace lockstep
