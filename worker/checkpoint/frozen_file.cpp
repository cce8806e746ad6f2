#include "worker/checkpoint/frozen_file.h"

#include "worker/checkpoint/sealed_file.h"

namespace lockstep {
namespace {

using FindFrozen = std::function<SharedBytes(const std::string& name)>;

WholeWeights with_frozen(const SharedBytes& file, const std::string& source, const FindFrozen& find) {
  WholeWeights whole{arrays_in(file, source), read_metadata(file.view)};
  check_seal(file.view, source);
  whole.metadata.erase(kSealKey);
  if (const auto name = whole.metadata.extract(kFrozenKey); !name.empty())
    whole.arrays.merge(arrays_in(find(name.mapped()), name.mapped()));
  return whole;
}

}  // namespace

Manifest::File write_frozen_file(const fs::path& run_folder, const NamedTensors& tensors,
                                 const Manifest::File& known) {
  Manifest::File entry;
  Checksum checksum;
  write_tensors(tensors, [&](std::string_view bytes) {
    checksum.add(bytes);
    entry.set_bytes(entry.bytes() + std::ssize(bytes));
  });
  entry.set_xxh3(checksum.hex());
  entry.set_name(fmt::format("frozen-{}.safetensors", entry.xxh3()));
  if (entry.name() == known.name()) return entry;

  AtomicFile output(run_folder / entry.name());
  write_tensors(tensors, [&](std::string_view bytes) { output.write(bytes); });
  output.commit();
  return entry;
}

WholeWeights WholeWeights::of(const fs::path& file) {
  return with_frozen(InputFile(file).map(), file.string(), [&](const std::string& name) {
    const fs::path folder = fs::weakly_canonical(file).parent_path();
    for (const fs::path& place : {folder, folder.parent_path().parent_path()}) {
      if (const fs::path frozen = place / fs::path(name).filename(); fs::is_regular_file(frozen))
        return InputFile(frozen).map();
    }
    throw bad_input("{} leaves its frozen weights to {}; copy that from its run folder into {}",
                    file.string(), name, folder.string());
  });
}

WholeWeights WholeWeights::of(const Checkpoint& checkpoint, const std::string& name) {
  const auto find = [&](const std::string& wanted) {
    const auto file = checkpoint.files.find(wanted);
    if (file == checkpoint.files.end()) throw bad_input("{} has no {}", checkpoint.folder.string(), wanted);
    return file->second;
  };
  return with_frozen(find(name), (checkpoint.folder / name).string(), find);
}

void WholeWeights::write(const fs::path& file) const {
  write_sealed(file, metadata,
               [&](const ByteSink& sink, const Metadata& sealed) { write_arrays(arrays, sink, sealed); });
}

}  // namespace lockstep
