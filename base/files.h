#pragma once

#include <sys/types.h>

#include <cerrno>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace lockstep {

namespace fs = std::filesystem;

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

// An unbuffered file whose every failure throws.
class OutputFile {
 public:
  static OutputFile create(const fs::path& path, mode_t mode = 0666);
  static OutputFile append_to(const fs::path& path);

  void write(std::string_view bytes);
  // The next write goes to the file's start.
  void rewind();
  void sync();

 private:
  OutputFile(fs::path path, int flags, mode_t mode);

  fs::path path_;
  Descriptor descriptor_;
};

// Becomes `path` on commit(), whole and durable. Until then, and after a failure, `path` is untouched.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path path, mode_t mode = 0666);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes) { file_.write(bytes); }
  // As the last write.
  void overwrite_start(std::string_view bytes) {
    file_.rewind();
    file_.write(bytes);
  }
  void commit();

 private:
  fs::path path_;
  fs::path partial_;
  OutputFile file_;
};

// Bad input that the system reported, which says nothing about the file's content.
class ReadError : public Error {
 public:
  ReadError(const fs::path& path, int number);
  bool is_missing() const { return number_ == ENOENT; }

 private:
  int number_;
};

// Throws bad input when the file can't be read or holds more than `limit` bytes.
std::string read_file(const fs::path& path, std::size_t limit = std::string::npos);
std::optional<std::string> try_read_file(const fs::path& path);
// Reads a piece at a time, with read_file()'s errors. `start` comes before each attempt's first piece.
void read_in_pieces(const fs::path& path, const std::function<void()>& start,
                    const std::function<void(std::string_view)>& take);

// As text, in whole seconds, which is all that some copies keep. Empty for a file that is missing.
std::string size_and_time(const fs::path& path);

void write_atomically(const fs::path& path, std::string_view bytes, mode_t mode = 0666);
void make_folder(const fs::path& folder);
// Whether this process may write in the folder, or may make it.
bool can_write_in(const fs::path& folder);
// In the system's temporary folder, for this user alone. Empty if another user has taken its name.
fs::path private_temporary_folder(std::string_view name);

// Renames, and syncs the folder so that the new name survives a power cut.
void rename_durably(const fs::path& from, const fs::path& to);
void sync_folder(const fs::path& folder);

// An exclusive lock that ends with the descriptor or the process. Empty when another process has it. On a
// file system without locks, it warns and succeeds.
Descriptor try_lock(const fs::path& file);
// Whether another descriptor has that lock. It makes no file.
bool is_locked(const fs::path& file);
// The lock, when it is free. The holder must have deadlines of its own.
Descriptor wait_for_lock(const fs::path& file, const std::function<void()>& while_waiting = {});

template <typename T>
std::string_view bytes_of(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace lockstep
