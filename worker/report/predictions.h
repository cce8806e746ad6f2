#pragma once

#include "base/files.h"
#include "worker/core/tensors.h"

namespace lockstep {

// predictions.safetensors, written a batch at a time. Nothing appears before commit().
class PredictionFile {
 public:
  PredictionFile(const fs::path& path, std::int64_t samples) : file_(path), samples_(samples) {}

  // The next rows, on the host.
  void add(const at::Tensor& rows);
  void commit() { file_.commit(); }

 private:
  AtomicFile file_;
  std::int64_t samples_;
  std::optional<Shape> shape_;
};

// predictions.csv, likewise.
class PredictionTable {
 public:
  PredictionTable(const fs::path& path, std::vector<std::string> class_names, bool multi_label);

  // `probabilities` is [files, classes], on the host.
  void add(const std::vector<std::string>& files, const at::Tensor& probabilities);
  void commit() { file_.commit(); }

 private:
  AtomicFile file_;
  std::vector<std::string> class_names_;
  bool multi_label_;
};

}  // namespace lockstep
