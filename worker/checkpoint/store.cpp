#include "worker/checkpoint/store.h"

#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kScratch = ".scratch";
constexpr std::string_view kPruned = ".pruned";
constexpr std::size_t kMaxManifestBytes = std::size_t{1} << 24;
constexpr double kMostCopiedBytes = 64 << 20;
constexpr std::size_t kMostOpenFiles = 128;

Manifest read_manifest(const fs::path& folder) {
  return open_manifest(read_file(folder / kManifestFile, kMaxManifestBytes));
}

void check_file(const Manifest::File& file, std::int64_t bytes, const Checksum& checksum) {
  if (bytes != file.bytes()) throw bad_input("{} has {} bytes, not {}", file.name(), bytes, file.bytes());
  if (checksum.hex() != file.xxh3()) throw bad_input("{} fails its checksum", file.name());
}

SharedBytes copy_checked(const fs::path& path, const Manifest::File& file) {
  const auto bytes = std::make_shared<const std::string>(read_file(path));
  check_file(file, std::ssize(*bytes), Checksum().add(*bytes));
  return {*bytes, bytes};
}

// The file is read before it is mapped, since a read reports errors that a mapping would raise as signals.
SharedBytes map_checked(const fs::path& path, const Manifest::File& file) {
  Checksum checksum;
  std::int64_t bytes = 0;
  const auto start = [&] {
    checksum = {};
    bytes = 0;
  };
  read_in_pieces(path, start, [&](std::string_view piece) {
    checksum.add(piece);
    bytes += std::ssize(piece);
  });
  check_file(file, bytes, checksum);
  return InputFile(path).map();
}

// A copy in memory survives the file's deletion by another host, but a mapping on NFS does not.
void read_files(Checkpoint& checkpoint, bool may_be_cleaned_up) {
  const Manifest& manifest = checkpoint.manifest;
  double total = 0;
  for (const Manifest::File& file : manifest.files()) total += static_cast<double>(file.bytes());
  for (const Manifest::File& file : manifest.files()) {
    checkpoint.files[file.name()] =
        (may_be_cleaned_up || total <= kMostCopiedBytes ? copy_checked : map_checked)(
            checkpoint.folder / fs::path(file.name()).filename(), file);
  }
  if (!manifest.has_frozen()) return;
  const fs::path run_folder = checkpoint.folder.parent_path().parent_path();
  checkpoint.files[manifest.frozen().name()] =
      map_checked(run_folder / fs::path(manifest.frozen().name()).filename(), manifest.frozen());
}

// Reads only the manifest if the checkpoint has a newer format.
Checkpoint read_checkpoint(const fs::path& folder, std::int64_t step, bool may_be_cleaned_up) {
  Checkpoint checkpoint{folder, read_manifest(folder)};
  if (checkpoint.manifest.state().step() != step)
    throw bad_input("it holds step {}", checkpoint.manifest.state().step());
  if (checkpoint.manifest.format_version() <= kCheckpointFormat) read_files(checkpoint, may_be_cleaned_up);
  return checkpoint;
}

void refuse_newer_format(const Checkpoint& checkpoint) {
  if (checkpoint.manifest.format_version() <= kCheckpointFormat) return;
  throw bad_input("{} has format {}, from Lockstep {}; this version reads up to format {}",
                  checkpoint.folder.string(), checkpoint.manifest.format_version(),
                  checkpoint.manifest.lockstep_version(), kCheckpointFormat);
}

void remove_quietly(const fs::path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

}  // namespace

CheckpointStore::Draft::Draft(const CheckpointStore& store, std::optional<int> survivor)
    : folder_(store.folder_ /
              (survivor ? fmt::format("{}-{}", kScratch, *survivor) : std::string(kScratch))) {
  remove_quietly(folder_);
  make_folder(folder_);
}

// Deleting a failed draft frees the room that the next start needs on a full disk.
CheckpointStore::Draft::~Draft() { remove_quietly(folder_); }

void CheckpointStore::Draft::append(const std::string& name, std::string_view bytes) {
  if (!open_.contains(name)) {
    if (open_.size() == kMostOpenFiles) sync();
    open_.emplace(name, OutputFile::append_to(folder_ / name));
  }
  open_.at(name).write(bytes);
  files_[name].checksum.add(bytes);
  files_[name].bytes += std::ssize(bytes);
}

void CheckpointStore::Draft::sync() {
  for (auto& [name, file] : open_) file.sync();
  open_.clear();
}

const fs::path& CheckpointStore::Draft::finish(Manifest& manifest) {
  sync();
  for (const auto& [name, written] : files_) {
    Manifest::File& entry = *manifest.add_files();
    entry.set_name(name);
    entry.set_bytes(written.bytes);
    entry.set_xxh3(written.checksum.hex());
  }
  return folder_;
}

std::optional<Checkpoint> CheckpointStore::newest() const {
  const auto folders = checkpoints_in(folder_.parent_path());
  std::vector<std::string> damage;
  for (const auto& [step, folder] : std::views::reverse(folders)) {
    Checkpoint checkpoint;
    try {
      checkpoint = read_checkpoint(folder, step, /*may_be_cleaned_up=*/false);
    } catch (const Error& error) {
      // After an I/O error the checkpoint may still be sound, and falling back would lose it.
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
  Checkpoint checkpoint = read_checkpoint(folder_ / checkpoint_name(step), step, /*may_be_cleaned_up=*/true);
  refuse_newer_format(checkpoint);
  return checkpoint;
}

bool CheckpointStore::run_has_ended() const {
  const auto folders = checkpoints_in(folder_.parent_path());
  try {
    return !folders.empty() && read_manifest(folders.rbegin()->second).state().finished();
  } catch (const Error&) {
    return false;  // The checkpoint is damaged, or has just been pruned.
  }
}

void CheckpointStore::tidy(std::int64_t step) const {
  std::error_code missing;
  for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(folder_, missing), {})) {
    if (entry.filename().string().starts_with(kScratch)) remove_quietly(entry);
  }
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
  write_atomically(folder_ / checkpoint_name(step) / kManifestFile, seal_manifest(manifest));
}

void CheckpointStore::commit(Manifest manifest, const std::vector<File>& files, std::int64_t keep) const {
  Draft draft(*this);
  for (const File& file : files)
    file.produce([&](std::string_view bytes) { draft.append(file.name, bytes); });
  commit(std::move(manifest), draft, keep);
}

void CheckpointStore::commit(Manifest manifest, Draft& draft, std::int64_t keep) const {
  const fs::path target = folder_ / checkpoint_name(manifest.state().step());
  if (fs::exists(target)) {
    Manifest stored = read_manifest(target);
    *stored.mutable_state() = manifest.state();
    if (const auto size = manifest.settings().find("trainer.batch_size"); size != manifest.settings().end())
      (*stored.mutable_settings())[size->first] = size->second;  // A later start is compared with this size.
    write_atomically(target / kManifestFile, seal_manifest(stored));
    return;
  }

  manifest.set_format_version(manifest.has_frozen() ? kCheckpointFormat : 1);
  manifest.set_lockstep_version(version());
  const fs::path& scratch = draft.finish(manifest);
  write_atomically(scratch / kManifestFile, seal_manifest(manifest));
  rename_durably(scratch, target);
  prune(keep, manifest.state());
}

// What can't be deleted now goes after a later checkpoint. On NFS, a reader's open file prevents deletion.
void CheckpointStore::prune(std::int64_t keep, const RunState& state) const {
  try {
    for (auto folders = checkpoints_in(folder_.parent_path()); keep > 0 && std::ssize(folders) > keep;
         folders.erase(folders.begin())) {
      const auto& [step, old] = *folders.begin();
      if (std::ranges::count(state.members(), step, &RunState::Member::kept_step) > 0) continue;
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
