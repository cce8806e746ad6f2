#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "base/files.h"

namespace lockstep {

// A folder that lasts as long as this.
struct Scratch {
  Scratch() {
    std::string name = ::testing::TempDir() + "lockstep-XXXXXX";
    path = ::mkdtemp(name.data());
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  void put(const fs::path& name, std::string_view text) const {
    make_folder((path / name).parent_path());
    write_atomically(path / name, text);
  }

  fs::path path;
};

}  // namespace lockstep
