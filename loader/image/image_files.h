#pragma once

#include <memory>

#include "base/input_file.h"
#include "loader/image/source.h"

namespace lockstep {

// A file index says where each encoded image is stored.
class FileIndex {
 public:
  struct Entry {
    InputFile file;
    std::int64_t offset;
    std::int64_t size;
  };

  virtual ~FileIndex() = default;

  virtual std::int64_t size() const = 0;
  virtual Entry open(std::int64_t id) const = 0;
  // Names an image for messages. It may be slow.
  virtual std::string describe(std::int64_t id) const = 0;
  // Returns the image's path, or "" for a member of an archive.
  virtual std::string file_of(std::int64_t /*id*/) const { return {}; }
  // The images' content is left out, since reading it at each start would take as long as an epoch.
  virtual void add_to(Checksum& checksum) const = 0;
  virtual void add_sizes_and_times(Checksum& checksum) const = 0;
};

// Indexes images that each have their own file.
class PathList : public FileIndex {
 public:
  explicit PathList(fs::path root) : root_(std::move(root)) {}

  // `path` is relative to the root, or absolute.
  void add(std::string_view path);

  std::int64_t size() const override { return std::ssize(starts_); }
  Entry open(std::int64_t id) const override;
  std::string describe(std::int64_t id) const override { return root_ / starts_[id]; }
  std::string file_of(std::int64_t id) const override { return (root_ / starts_[id]).lexically_normal(); }
  void add_to(Checksum& checksum) const override;
  void add_sizes_and_times(Checksum& checksum) const override;

 private:
  fs::path root_;
  // The zero-terminated paths are stored in blocks that never move, so that growing copies nothing.
  std::vector<std::vector<char>> blocks_;
  std::vector<const char*> starts_;
};

struct Decoding {
  bool upright = false;  // This applies the EXIF orientation.
  int cache_side = 0;    // Unless this is 0, images are shrunk to this shorter side and cached.
  fs::path cache_folder;
};

// `origin` distinguishes this data's cache from those of other data with the same file names.
std::unique_ptr<ImageSource> decode_files(std::unique_ptr<FileIndex> files, const Decoding& decoding,
                                          const fs::path& origin);

}  // namespace lockstep
