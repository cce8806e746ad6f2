#pragma once

#include <memory>

#include "base/files.h"

namespace lockstep {

// Pairs a view of bytes with the owner that keeps them alive.
struct SharedBytes {
  std::string_view view;
  std::shared_ptr<const void> owner;
};

// Drops a mapped file's pages from this process's memory, until they are read again. It does nothing to bytes
// that are not from a mapped file.
void drop_pages(const SharedBytes& bytes);

// Passes the bytes to `sink` a piece at a time, and drops each piece's pages afterwards.
void stream_bytes(const SharedBytes& bytes, const std::function<void(std::string_view)>& sink);

// Reads a regular file from any thread. Every failure is bad input that names the file.
class InputFile {
 public:
  explicit InputFile(fs::path path);

  std::int64_t size() const { return size_; }
  // The stamp changes when the file's size or modification time does.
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
