#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace lockstep {

// A checkpoint holds these files. An export has kModelFile too.
constexpr std::string_view kModelFile = "model.safetensors";
constexpr std::string_view kOptimizerFile = "optimizer.safetensors";
constexpr std::string_view kStateFile = "state.safetensors";  // Only a task with Statefuls has this file.
constexpr std::string_view kManifestFile = "manifest.json";

// A RunFolder gives the paths within a --model_dir, for the trainer and the launcher. docs/formats.md
// describes the files.
struct RunFolder {
  fs::path root;

  fs::path params() const { return root / "params.yaml"; }
  fs::path lock() const { return root / ".lock"; }
  // trainrun holds this lock across restarts, or lockstep.fit for its whole call. It has the holder's token.
  fs::path owner_lock() const { return root / ".owner"; }
  fs::path sample_digests() const { return root / ".samples"; }
  fs::path checkpoints() const { return root / "checkpoints"; }
  fs::path latest_export() const { return root / "export" / "latest"; }
  fs::path best_export() const { return root / "export" / "best"; }

  fs::path result() const { return root / "result.json"; }
  fs::path metrics() const { return root / "metrics.jsonl"; }
  fs::path timing() const { return root / "timing.csv"; }
  fs::path tensorboard() const { return root / "tensorboard"; }
  fs::path samples() const { return root / "samples"; }
  fs::path contact_sheet() const { return samples() / "contact-sheet.html"; }
  // Returns the record of one start of the run. Starts are numbered from 1.
  fs::path start(int number) const;

  // These two files let a client reach the running job.
  fs::path cluster() const { return root / "cluster.json"; }
  fs::path token() const { return root / "control.token"; }
  fs::path logs() const { return root / "logs"; }
  fs::path trainer_log() const { return logs() / "trainer.log"; }
  fs::path launcher_log() const { return logs() / "trainrun.log"; }
  fs::path launcher_lock() const { return logs() / ".trainrun.lock"; }

  // A continuous evaluation holds this lock, and records its last step and best accuracy in evaluated_step().
  fs::path evaluation_lock() const { return root / ".evaluation.lock"; }
  fs::path evaluated_step() const { return root / "evaluated_step"; }

  // A search keeps its state and its training arrays here.
  fs::path search() const { return root / "search.json"; }
  fs::path arrays() const { return root / "arrays"; }
};

// Returns the places where a folder that a user names may hold weights. They treat it, in order, as a
// checkpoint or an export, as the export/ of a run, and as a run folder.
std::vector<fs::path> weight_folders(const fs::path& folder);

}  // namespace lockstep
