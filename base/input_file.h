#pragma once

#include <memory>

#include "base/files.h"

namespace lockstep {

// Bytes, and what keeps them alive.
struct SharedBytes {
  std::string_view view;
  std::shared_ptr<const void> owner;
};

// Takes the pages of a mapped file out of this process's memory. They come back when they are read. Does
// nothing to bytes of any other owner.
void drop_pages(const SharedBytes& bytes);

// A piece at a time, whose pages are dropped behind it.
void stream_bytes(const SharedBytes& bytes, const std::function<void(std::string_view)>& sink);

// A regular file, open for reading from any thread. Every failure is bad input that names it.
class InputFile {
 public:
  explicit InputFile(fs::path path);

  std::int64_t size() const { return size_; }
  // Changes when the file does.
  std::uint64_t stamp() const { return stamp_; }

  void read(std::int64_t offset, std::span<char> out) const;
  SharedBytes map() const;

 private:
  fs::path path_;
  Descriptor descriptor_;
  std::int64_t size_;
  std::uint64_t stamp_;
};

}  // namespace lockstep
