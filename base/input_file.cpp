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

struct Unmap {
  std::size_t size;
  void operator()(void* start) const { ::munmap(start, size); }
};

}  // namespace

void drop_pages(const SharedBytes& bytes) {
  if (std::get_deleter<Unmap>(bytes.owner) == nullptr) return;
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(bytes.view.data()) % ::sysconf(_SC_PAGESIZE);
  ::madvise(const_cast<char*>(bytes.view.data()) - into_page, bytes.view.size() + into_page, MADV_DONTNEED);
}

void stream_bytes(const SharedBytes& bytes, const std::function<void(std::string_view)>& sink) {
  constexpr std::size_t kPieceBytes = std::size_t{4} << 20;
  for (std::size_t at = 0; at < bytes.view.size(); at += kPieceBytes) {
    sink(bytes.view.substr(at, kPieceBytes));
    drop_pages({bytes.view.substr(at, kPieceBytes), bytes.owner});
  }
}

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
  return {{static_cast<const char*>(start), size}, {start, Unmap{size}}};
}

}  // namespace lockstep
