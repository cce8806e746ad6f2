#pragma once

#include "loader/formats/zip.h"

namespace lockstep {

inline ZipEntries read_zip(const SharedBytes& file) {
  return read_zip(file, (4 * file.view.size()) + (256U << 20));
}

}  // namespace lockstep
