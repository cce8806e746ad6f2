#include "base/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "base/checksum.h"
#include "base/error.h"

namespace lockstep {
namespace {

Error read_error(const fs::path& path, std::string_view why = describe_errno()) {
  return bad_input("cannot read {}: {}", path.string(), why);
}

}  // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!descriptor_ || ::fstat(descriptor_.get(), &status) != 0) throw read_error(path_);
  if (!S_ISREG(status.st_mode)) throw read_error(path_, "it is not a regular file");
  size_ = status.st_size;
  const std::array<std::int64_t, 3> state{size_, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  stamp_ = Checksum().add(bytes_of(std::span(state.data(), state.size()))).value();
}

void InputFile::read(std::int64_t offset, std::span<char> out) const {
  while (!out.empty()) {
    const ssize_t got = ::pread(descriptor_.get(), out.data(), out.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw read_error(path_);
    if (got == 0) throw read_error(path_, "it is truncated");
    offset += got;
    out = out.subspan(got);
  }
}

SharedBytes InputFile::map() const {
  if (size_ == 0) return {};
  const auto size = static_cast<std::size_t>(size_);
  void* start = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor_.get(), 0);
  if (start == MAP_FAILED) throw read_error(path_);
  return {{static_cast<const char*>(start), size}, {start, [size](void* mapped) { ::munmap(mapped, size); }}};
}

}  // namespace lockstep
