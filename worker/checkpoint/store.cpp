#include "worker/checkpoint/store.h"

#include <ranges>

#include "base/checksum.h"
#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kScratch = ".scratch";
constexpr std::string_view kPruned = ".pruned";
constexpr std::size_t kMaxManifestBytes = std::size_t{1} << 24;

Manifest read_manifest(const fs::path& folder) {
  return open_manifest(read_file(folder / kManifestFile, kMaxManifestBytes));
}

void read_files(Checkpoint& checkpoint) {
  for (const Manifest::File& file : checkpoint.manifest.files()) {
    std::string bytes = read_file(checkpoint.folder / fs::path(file.name()).filename());
    if (std::ssize(bytes) != file.bytes())
      throw bad_input("{} has {} bytes, not {}", file.name(), bytes.size(), file.bytes());
    if (Checksum().add(bytes).hex() != file.xxh3()) throw bad_input("{} fails its checksum", file.name());
    checkpoint.files[file.name()] = std::move(bytes);
  }
}

// Leaves the files of a newer format unread.
Checkpoint read_checkpoint(const fs::path& folder, std::int64_t step) {
  Checkpoint checkpoint{folder, read_manifest(folder)};
  if (checkpoint.manifest.state().step() != step)
    throw bad_input("it holds step {}", checkpoint.manifest.state().step());
  if (checkpoint.manifest.format_version() <= kCheckpointFormat) read_files(checkpoint);
  return checkpoint;
}

void refuse_newer_format(const Checkpoint& checkpoint) {
  if (checkpoint.manifest.format_version() <= kCheckpointFormat) return;
  throw bad_input("{} has format {}, from Lockstep {}; this version reads up to format {}",
                  checkpoint.folder.string(), checkpoint.manifest.format_version(),
                  checkpoint.manifest.lockstep_version(), kCheckpointFormat);
}

Manifest::File write_file(const fs::path& folder, const CheckpointStore::File& file) {
  OutputFile output = OutputFile::create(folder / file.name);
  Checksum checksum;
  Manifest::File entry;
  file.produce([&](std::string_view bytes) {
    output.write(bytes);
    checksum.add(bytes);
    entry.set_bytes(entry.bytes() + std::ssize(bytes));
  });
  output.sync();
  entry.set_name(file.name);
  entry.set_xxh3(checksum.hex());
  return entry;
}

void remove_quietly(const fs::path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

}  // namespace

std::optional<Checkpoint> CheckpointStore::newest() const {
  const auto folders = checkpoints_in(folder_.parent_path());
  std::vector<std::string> damage;
  for (const auto& [step, folder] : std::views::reverse(folders)) {
    Checkpoint checkpoint;
    try {
      checkpoint = read_checkpoint(folder, step);
    } catch (const Error& error) {
      // The checkpoint may be sound, and falling back would lose it.
      if (const auto* unread = dynamic_cast<const ReadError*>(&error);
          unread != nullptr && !unread->is_missing())
        throw failure("{}; nothing was changed, so run the same command again", error.what());
      damage.push_back(fmt::format("{} is damaged: {}", folder.string(), error.what()));
      continue;
    }
    refuse_newer_format(checkpoint);
    for (const std::string& line : damage) log::warn("{}; using {}", line, folder.filename().string());
    return checkpoint;
  }
  if (damage.empty()) return std::nullopt;
  throw bad_input("{}; there is no good checkpoint, so restore one, or start afresh in another --model_dir",
                  damage.front());
}

Checkpoint CheckpointStore::read(std::int64_t step) const {
  Checkpoint checkpoint = read_checkpoint(folder_ / checkpoint_name(step), step);
  refuse_newer_format(checkpoint);
  return checkpoint;
}

bool CheckpointStore::run_has_ended() const {
  const auto folders = checkpoints_in(folder_.parent_path());
  try {
    return !folders.empty() && read_manifest(folders.rbegin()->second).state().finished();
  } catch (const Error&) {
    return false;  // damaged, or just cleaned up
  }
}

void CheckpointStore::tidy(std::int64_t step) const {
  remove_quietly(folder_ / kScratch);
  for (const auto& [later, folder] : checkpoints_in(folder_.parent_path())) {
    if (later <= step) continue;
    const fs::path aside = folder.string() + ".damaged";
    remove_quietly(aside);
    rename_durably(folder, aside);
  }
}

void CheckpointStore::reopen(std::int64_t step) const {
  Manifest manifest = read_manifest(folder_ / checkpoint_name(step));
  manifest.mutable_state()->set_finished(false);
  commit(std::move(manifest), {}, 0);
}

void CheckpointStore::commit(Manifest manifest, const std::vector<File>& files, std::int64_t keep) const {
  const fs::path target = folder_ / checkpoint_name(manifest.state().step());
  if (fs::exists(target)) {
    Manifest stored = read_manifest(target);
    *stored.mutable_state() = manifest.state();
    write_atomically(target / kManifestFile, seal_manifest(stored));
    return;
  }

  const fs::path scratch = folder_ / kScratch;
  try {
    make_folder(scratch);
    manifest.set_format_version(kCheckpointFormat);
    manifest.set_lockstep_version(version());
    for (const File& file : files) *manifest.add_files() = write_file(scratch, file);
    write_atomically(scratch / kManifestFile, seal_manifest(manifest));
    rename_durably(scratch, target);
  } catch (...) {
    remove_quietly(scratch);  // on a full disk, this is the room that the next start needs
    throw;
  }
  prune(keep);
}

// What can't go now goes after a later checkpoint. On NFS, a file that some reader has open is enough.
void CheckpointStore::prune(std::int64_t keep) const {
  try {
    for (auto folders = checkpoints_in(folder_.parent_path()); keep > 0 && std::ssize(folders) > keep;
         folders.erase(folders.begin())) {
      const fs::path& old = folders.begin()->second;
      make_folder(folder_ / kPruned);
      remove_quietly(folder_ / kPruned / old.filename());
      rename_durably(old, folder_ / kPruned / old.filename());
    }
    fs::remove_all(folder_ / kPruned);
  } catch (const std::runtime_error& error) {
    log::warn("an old checkpoint stays for now: {}", error.what());
  }
}

}  // namespace lockstep
