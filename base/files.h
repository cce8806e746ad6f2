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

// Writes a file without buffering, and throws on every failure.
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

// The file becomes `path` on commit(), whole and durable. Until then, or on failure, `path` is untouched.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path path, mode_t mode = 0666);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes) { file_.write(bytes); }
  // Overwrites the start of the file. This must be the last write.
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

// A ReadError is bad input that the system reported, so it says nothing about the file's content.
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
// Reads a piece at a time, and throws like read_file(). `start` is called before each attempt's first piece.
void read_in_pieces(const fs::path& path, const std::function<void()>& start,
                    const std::function<void(std::string_view)>& take);

// Returns a file's size and mtime as text, or "" if it is missing. Some copies keep only whole seconds.
std::string size_and_time(const fs::path& path);

void write_atomically(const fs::path& path, std::string_view bytes, mode_t mode = 0666);
void make_folder(const fs::path& folder);
// Returns whether this process may write in the folder, or may create it.
bool can_write_in(const fs::path& folder);
// Returns a temporary folder for this user alone, or an empty path if another user has taken its name.
fs::path private_temporary_folder(std::string_view name);

// Renames, and syncs the folder so that the new name survives a power cut.
void rename_durably(const fs::path& from, const fs::path& to);
void sync_folder(const fs::path& folder);

// Takes an exclusive lock that ends with the descriptor or the process. The result is empty if another
// process holds the lock. On a file system without locks, it warns and succeeds.
Descriptor try_lock(const fs::path& file);
// Returns whether another descriptor holds the lock of try_lock(). It creates no file.
bool is_locked(const fs::path& file);
// Waits for the lock without a deadline, so the holder must have deadlines of its own.
Descriptor wait_for_lock(const fs::path& file, const std::function<void()>& while_waiting = {});

template <typename T>
std::string_view bytes_of(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace lockstep
