#include "loader/formats/zip.h"

#include <archive.h>
#include <archive_entry.h>

#include <clocale>

#include "base/error.h"

namespace lockstep {
namespace {

// libarchive's CRC takes a block's length in 32 bits, and a block is in memory while it is checked.
constexpr std::size_t kZipBlockBytes = std::size_t{16} << 20;

// libarchive converts names to the thread's locale, and loses those that it can't.
class Utf8Locale {
 public:
  Utf8Locale() : utf8_(::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr)), before_(::uselocale(utf8_)) {}
  Utf8Locale(const Utf8Locale&) = delete;
  Utf8Locale& operator=(const Utf8Locale&) = delete;
  ~Utf8Locale() {
    ::uselocale(before_);
    if (utf8_ != nullptr) ::freelocale(utf8_);
  }

 private:
  locale_t utf8_;
  locale_t before_;
};

Error damaged_zip(archive* zip) {
  const char* why = archive_error_string(zip);
  return bad_input("it is damaged or truncated ({})", why != nullptr ? why : "no reason given");
}

// `promised` is the size that the archive gives, which may be a lie.
SharedBytes read_entry(archive* zip, const SharedBytes& file, std::size_t promised, std::size_t& room,
                       std::size_t limit) {
  std::string_view in_place;
  const auto copy = std::make_shared<std::string>();
  while (true) {
    const void* data = nullptr;
    std::size_t size = 0;
    la_int64_t offset = 0;
    const int status = archive_read_data_block(zip, &data, &size, &offset);
    if (status == ARCHIVE_EOF) break;
    if (status != ARCHIVE_OK) throw damaged_zip(zip);
    if (size == 0) continue;
    if (std::max(size, std::exchange(promised, 0)) > room)
      throw bad_input("it unpacks to over the limit of {} bytes", limit);
    room -= size;
    const std::string_view block(static_cast<const char*>(data), size);
    const bool mapped = std::less_equal()(file.view.begin(), block.begin()) &&
                        std::less_equal()(block.end(), file.view.end());
    if (mapped) drop_pages({block, file.owner});
    if (mapped && copy->empty() && (in_place.empty() || in_place.end() == block.begin())) {
      in_place = {block.begin() - in_place.size(), block.end()};
    } else {
      copy->append(std::exchange(in_place, {})).append(block);
    }
  }
  return copy->empty() ? SharedBytes{in_place, file.owner} : SharedBytes{*copy, copy};
}

}  // namespace

ZipEntries read_zip(const SharedBytes& file, std::size_t limit) {
  const Utf8Locale locale;
  const std::unique_ptr<archive, decltype(&archive_read_free)> zip(archive_read_new(), archive_read_free);
  archive_read_support_format_zip_seekable(zip.get());
  if (archive_read_open_memory2(zip.get(), file.view.data(), file.view.size(), kZipBlockBytes) != ARCHIVE_OK)
    throw damaged_zip(zip.get());

  ZipEntries entries;
  std::size_t room = limit;
  archive_entry* entry = nullptr;
  for (int status = 0; (status = archive_read_next_header(zip.get(), &entry)) != ARCHIVE_EOF;) {
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) throw damaged_zip(zip.get());
    const char* path = archive_entry_pathname(entry);
    if (path == nullptr) throw damaged_zip(zip.get());
    const std::string_view name = path;
    const std::string key(name.substr(name.find('/') + 1));
    entries[key] = read_entry(zip.get(), file, archive_entry_size(entry), room, limit);
  }
  return entries;
}

}  // namespace lockstep
