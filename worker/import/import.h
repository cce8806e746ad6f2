#pragma once

#include <filesystem>

#include "loader/formats/zip.h"
#include "worker/graph/graph.h"

namespace lockstep {

// Imports an archive from torch.export.save or lockstep.export, and never unpickles anything. Throws bad
// input that names the file, what is wrong with it, and the remedy.
Model import_model(const std::filesystem::path& path);
// Works like import_model(), on an archive that has been unpacked.
Model import_entries(ZipEntries entries);

}  // namespace lockstep
