#pragma once

#include <filesystem>

#include "worker/graph/graph.h"

namespace lockstep {

// Whether --model names a file rather than a built-in model.
bool names_a_file(std::string_view model);

// From an archive of torch.export.save or lockstep.export. Unpickles nothing. Throws bad input that names the
// file, what is wrong with it, and the remedy.
Model import_model(const std::filesystem::path& path);

}  // namespace lockstep
