#pragma once

#include <filesystem>

#include "loader/formats/zip.h"
#include "worker/graph/graph.h"

namespace lockstep {

// From an archive of torch.export.save or lockstep.export. Unpickles nothing. Throws bad input that names the
// file, what is wrong with it, and the remedy.
Model import_model(const std::filesystem::path& path);
// The same, from an archive that has been unpacked.
Model import_entries(ZipEntries entries);

}  // namespace lockstep
