#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/checksum.h"
#include "base/error.h"
#include "base/log.h"

namespace lockstep {
namespace {

Error write_error(const fs::path& path) {
  return failure("cannot write {}: {}", path.string(), describe_errno());
}

constexpr int kReadAttempts = 4;
constexpr std::chrono::milliseconds kReadPause{200};

// Returns false, with errno set, on failure. Reads to the end because pipes and /proc state no size.
bool read_once(const fs::path& path, std::size_t limit, std::string& bytes) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) return false;
  std::size_t used = 0;
  bytes.resize(std::min(static_cast<std::size_t>(status.st_size), limit) + 1);
  while (used <= limit) {
    if (used == bytes.size()) bytes.resize((2 * used) + 4096);
    const ssize_t count = TEMP_FAILURE_RETRY(::read(file.get(), bytes.data() + used, bytes.size() - used));
    if (count < 0) return false;
    if (count == 0) break;
    used += count;
  }
  bytes.resize(used);
  return true;
}

// Reads are retried because network file systems have transient failures.
bool with_retries(const std::function<bool()>& read) {
  for (int attempt = 1; !read(); ++attempt) {
    if (attempt == kReadAttempts || (errno != EIO && errno != ESTALE)) return false;
    std::this_thread::sleep_for(attempt * kReadPause);
  }
  return true;
}

bool read_all(const fs::path& path, std::size_t limit, std::string& bytes) {
  return with_retries([&] { return read_once(path, limit, bytes); });
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

OutputFile::OutputFile(fs::path path, int flags, mode_t mode)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), flags | O_WRONLY | O_CREAT | O_CLOEXEC, mode)) {
  if (!descriptor_) throw write_error(path_);
}

OutputFile OutputFile::create(const fs::path& path, mode_t mode) {
  ::unlink(path.c_str());  // A leftover file would keep its old mode.
  return {path, O_EXCL, mode};
}

OutputFile OutputFile::append_to(const fs::path& path) { return {path, O_APPEND, 0666}; }

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor_.get(), bytes.data(), bytes.size()));
    if (count < 0) throw write_error(path_);
    bytes.remove_prefix(count);
  }
}

void OutputFile::rewind() {
  if (::lseek(descriptor_.get(), 0, SEEK_SET) != 0) throw write_error(path_);
}

void OutputFile::sync() {
  if (::fsync(descriptor_.get()) != 0) throw write_error(path_);
}

AtomicFile::AtomicFile(fs::path path, mode_t mode)
    : path_(std::move(path)),
      // The partial file has an unrelated name, so that a reader such as TensorBoard does not pick it up.
      partial_(path_.parent_path() /
               fmt::format(".partial-{}", Checksum().add(path_.filename().string()).hex())),
      file_(OutputFile::create(partial_, mode)) {}

AtomicFile::~AtomicFile() {
  if (!partial_.empty()) ::unlink(partial_.c_str());
}

void AtomicFile::commit() {
  file_.sync();
  rename_durably(partial_, path_);
  partial_.clear();
}

ReadError::ReadError(const fs::path& path, int number)
    : Error(bad_input("cannot read {}: {}", path.string(), describe_errno(number))), number_(number) {}

std::string read_file(const fs::path& path, std::size_t limit) {
  std::error_code unknown;  // The size may be unknown, as a pipe's is.
  const bool too_large = fs::file_size(path, unknown) > limit && !unknown;
  std::string bytes;
  if (!too_large && !read_all(path, limit, bytes)) throw ReadError(path, errno);
  if (too_large || bytes.size() > limit)
    throw bad_input("{} is larger than the limit of {} bytes", path.string(), limit);
  return bytes;
}

std::optional<std::string> try_read_file(const fs::path& path) {
  std::string bytes;
  if (!read_all(path, std::string::npos, bytes)) return std::nullopt;
  return bytes;
}

void read_in_pieces(const fs::path& path, const std::function<void()>& start,
                    const std::function<void(std::string_view)>& take) {
  std::string piece(std::size_t{1} << 20, '\0');
  const auto read = [&] {
    const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!file) return false;
    start();
    while (true) {
      const ssize_t count = TEMP_FAILURE_RETRY(::read(file.get(), piece.data(), piece.size()));
      if (count <= 0) return count == 0;
      take({piece.data(), static_cast<std::size_t>(count)});
    }
  };
  if (!with_retries(read)) throw ReadError(path, errno);
}

std::string size_and_time(const fs::path& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? fmt::format("{} {};", status.st_size, status.st_mtime) : "";
}

void write_atomically(const fs::path& path, std::string_view bytes, mode_t mode) {
  AtomicFile file(path, mode);
  file.write(bytes);
  file.commit();
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw failure("cannot create the folder {}: {}", folder.string(), error.message());
}

bool can_write_in(const fs::path& folder) {
  std::error_code unknown;
  fs::path nearest = fs::absolute(folder);
  while (!fs::exists(nearest, unknown) && nearest.has_relative_path()) nearest = nearest.parent_path();
  return fs::is_directory(nearest, unknown) && ::access(nearest.c_str(), W_OK) == 0;
}

fs::path private_temporary_folder(std::string_view name) {
  std::error_code unknown;
  const fs::path folder = fs::temp_directory_path(unknown) / fmt::format("{}-{}", name, ::geteuid());
  ::mkdir(folder.c_str(), 0700);
  struct stat status{};
  const bool is_ours =
      ::lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == ::geteuid();
  return is_ours ? folder : fs::path();
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) throw write_error(to);
  sync_folder(to.has_parent_path() ? to.parent_path() : ".");
}

void sync_folder(const fs::path& folder) {
  const Descriptor descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems can't sync a folder, and say so with EINVAL.
  if (!descriptor || (::fsync(descriptor.get()) != 0 && errno != EINVAL)) throw write_error(folder);
}

Descriptor try_lock(const fs::path& file) {
  Descriptor descriptor(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!descriptor) throw write_error(file);
  if (::flock(descriptor.get(), LOCK_EX | LOCK_NB) == 0) return descriptor;
  if (errno == EWOULDBLOCK) return Descriptor();
  if (errno != ENOLCK && errno != ENOSYS && errno != EOPNOTSUPP)
    throw failure("cannot lock {}: {}", file.string(), describe_errno());
  log::warn("cannot lock {}: {}; going on without the lock", file.string(), describe_errno());
  return descriptor;
}

bool is_locked(const fs::path& file) {
  const Descriptor descriptor(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  return descriptor && ::flock(descriptor.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

Descriptor wait_for_lock(const fs::path& file, const std::function<void()>& while_waiting) {
  while (true) {
    if (Descriptor lock = try_lock(file)) return lock;
    if (while_waiting) while_waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

}  // namespace lockstep
