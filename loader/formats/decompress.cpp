#include "loader/formats/decompress.h"

#include <archive.h>

#include <memory>

#include "base/checksum.h"
#include "base/error.h"
#include "base/input_file.h"
#include "base/log.h"

namespace lockstep {
namespace {

// Images hardly compress, but a tar file of tiny ones is mostly padding.
constexpr std::int64_t kMostGrowthOfAShard = 100;
constexpr std::int64_t kFreeShardBytes = std::int64_t{256} << 20;
constexpr std::size_t kPieceBytes = std::size_t{1} << 20;

void decompress_into(const fs::path& file, std::int64_t limit, AtomicFile& output) {
  const std::unique_ptr<archive, decltype(&archive_read_free)> reader(archive_read_new(), archive_read_free);
  const auto fault = [&] {
    const char* why = archive_error_string(reader.get());
    return bad_input("cannot decompress {}: {}", file.string(), why != nullptr ? why : "it is damaged");
  };
  for (const int filter : {ARCHIVE_FILTER_GZIP, ARCHIVE_FILTER_BZIP2, ARCHIVE_FILTER_XZ, ARCHIVE_FILTER_ZSTD})
    archive_read_support_filter_by_code(reader.get(), filter);
  archive_read_support_format_raw(reader.get());
  archive_entry* entry = nullptr;
  if (archive_read_open_filename(reader.get(), file.c_str(), kPieceBytes) != ARCHIVE_OK ||
      archive_read_next_header(reader.get(), &entry) != ARCHIVE_OK)
    throw fault();
  std::string piece(kPieceBytes, '\0');
  for (std::int64_t total = 0;;) {
    const la_ssize_t count = archive_read_data(reader.get(), piece.data(), piece.size());
    if (count < 0) throw fault();
    if (count == 0) return;
    total += count;
    if (total > limit) throw bad_input("{} unpacks to over the limit of {} bytes", file.string(), limit);
    output.write(std::string_view(piece).substr(0, count));
  }
}

}  // namespace

fs::path decompressed(const fs::path& file, const fs::path& cache_folder) {
  const InputFile source(file);
  const std::string identity =
      Checksum().add(fs::canonical(file).string()).add(std::to_string(source.stamp())).hex();
  fs::path copy = cache_folder / fmt::format("{}-{}", identity, file.stem().string());
  if (fs::exists(copy)) return copy;
  try {
    make_folder(cache_folder);
    const Descriptor turn = wait_for_lock(cache_folder / ".decompress.lock");
    if (fs::exists(copy)) return copy;
    log::info("decompressing {} into {}", file.string(), cache_folder.string());
    AtomicFile output(copy);
    decompress_into(file, (kMostGrowthOfAShard * source.size()) + kFreeShardBytes, output);
    output.commit();
  } catch (const Error& error) {
    if (error.code() == ExitCode::kBadInput) throw;
    throw bad_input("{}; choose a --cache_dir with room for the decompressed shards", error.what());
  }
  return copy;
}

}  // namespace lockstep
