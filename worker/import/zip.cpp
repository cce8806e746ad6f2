#include "worker/import/zip.h"

#include <archive.h>
#include <archive_entry.h>

#include "base/error.h"

namespace lockstep {
namespace {

// Weights hardly compress, and graphs are small.
constexpr std::size_t kMaxExpansion = 4;
constexpr std::size_t kFreeExpansionBytes = std::size_t{256} << 20;

Error damaged(archive* zip) {
  const char* why = archive_error_string(zip);
  return bad_input("it is damaged or truncated ({})", why != nullptr ? why : "no reason given");
}

// `promised` is the size that the archive gives, which may be a lie.
SharedBytes read_entry(archive* zip, const SharedBytes& file, std::size_t promised, std::size_t& room) {
  std::string_view in_place;
  const auto copy = std::make_shared<std::string>();
  while (true) {
    const void* data = nullptr;
    std::size_t size = 0;
    la_int64_t offset = 0;
    const int status = archive_read_data_block(zip, &data, &size, &offset);
    if (status == ARCHIVE_EOF) break;
    if (status != ARCHIVE_OK) throw damaged(zip);
    if (size == 0) continue;
    if (std::max(size, std::exchange(promised, 0)) > room)
      throw bad_input("it unpacks to over {} times its size", kMaxExpansion);
    room -= size;
    const std::string_view block(static_cast<const char*>(data), size);
    const bool mapped = std::less_equal()(file.view.begin(), block.begin()) &&
                        std::less_equal()(block.end(), file.view.end());
    if (mapped && in_place.empty() && copy->empty()) {
      in_place = block;
    } else {
      copy->append(std::exchange(in_place, {})).append(block);
    }
  }
  return copy->empty() ? SharedBytes{in_place, file.owner} : SharedBytes{*copy, copy};
}

}  // namespace

ZipEntries read_zip(const SharedBytes& file) {
  const std::unique_ptr<archive, decltype(&archive_read_free)> zip(archive_read_new(), archive_read_free);
  archive_read_support_format_zip_seekable(zip.get());
  if (archive_read_open_memory(zip.get(), file.view.data(), file.view.size()) != ARCHIVE_OK)
    throw damaged(zip.get());

  ZipEntries entries;
  std::size_t room = (kMaxExpansion * file.view.size()) + kFreeExpansionBytes;
  archive_entry* entry = nullptr;
  for (int status = 0; (status = archive_read_next_header(zip.get(), &entry)) != ARCHIVE_EOF;) {
    // The first folder is the file's name when it was saved. It warns if that has accents.
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) throw damaged(zip.get());
    const char* path = archive_entry_pathname(entry);
    if (path == nullptr) throw damaged(zip.get());
    const std::string_view name = path;
    const std::string key(name.substr(name.find('/') + 1));
    entries[key] = read_entry(zip.get(), file, archive_entry_size(entry), room);
  }
  return entries;
}

}  // namespace lockstep
