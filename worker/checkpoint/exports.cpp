#include "worker/checkpoint/exports.h"

#include "base/json.h"
#include "worker/checkpoint/sealed_file.h"
#include "worker/checkpoint/tensor_files.h"

namespace lockstep {

void Export::write(const fs::path& folder) const {
  make_folder(folder);
  Metadata all = metadata;
  if (!class_names.empty()) {
    all["classes"] = dump_json(class_names);
    write_atomically(folder / "classes.json", all["classes"] + "\n");
  }
  for (const auto& [name, text] : assets) {
    if (try_read_file(folder / name) != text) write_atomically(folder / name, text);
  }
  for (const TensorFile& file : files) {
    Metadata merged = file.metadata;
    merged.insert(all.begin(), all.end());
    write_sealed(folder / file.name, merged, [&](const ByteSink& sink, const Metadata& sealed) {
      write_tensors(file.tensors, sink, sealed);
    });
  }
}

void copy_assets(const fs::path& from, const fs::path& to) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(from, ignored)) {
    const fs::path& file = entry.path();
    if (file.extension() == ".json" || file.extension() == ".txt")
      write_atomically(to / file.filename(), read_file(file));
  }
}

}  // namespace lockstep
