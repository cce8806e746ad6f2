#include "worker/checkpoint/writer.h"

#include <c10/util/ParallelGuard.h>

#include <algorithm>

#include "base/error.h"
#include "proto/run_folder.h"
#include "worker/checkpoint/tensor_files.h"

namespace lockstep {
namespace {

std::int64_t room_for(const at::Tensor& tensor) {
  return static_cast<std::int64_t>((tensor.nbytes() + 63) / 64 * 64);
}

NamedTensors as_stored(const TensorFile& file) {
  NamedTensors tensors = file.tensors;
  for (auto& [name, tensor] : tensors) {
    if (file.stored_as_float.contains(name)) tensor = tensor.to(at::kFloat);
  }
  return tensors;
}

}  // namespace

// Copies keep the strides of the originals, so that each is one run of bytes. Reordering is the background's
// job.
CheckpointWriter::CheckpointWriter(const Rank& rank, RunFolder folder, std::int64_t keep, Contents contents)
    : rank_(rank), folder_(std::move(folder)), keep_(keep), staged_(std::move(contents)) {
  std::map<const void*, std::vector<at::Tensor*>>
      users;  // a tensor that stands in several places is copied once
  for (auto* files : {&staged_.checkpoint, &staged_.exported.files}) {
    for (TensorFile& file : *files) {
      for (auto& [name, tensor] : file.tensors) {
        const auto holds = [&held = tensor](const at::Tensor& snapshot) {
          return snapshot.is_alias_of(held);
        };
        if (tensor.numel() > 0 && std::ranges::none_of(staged_.snapshots, holds))
          users[tensor.const_data_ptr()].push_back(&tensor);
      }
    }
  }
  std::int64_t total = 0;
  for (const auto& [address, places] : users) total += room_for(*places[0]);
  const at::Tensor block = tensor_over(rank.device.allocate_staging(total), {total}, at::kByte, at::kCPU);
  std::int64_t offset = 0;
  for (const auto& [address, places] : users) {
    const at::Tensor original = *places[0];
    const at::Tensor room = block.narrow(0, offset, room_for(original)).view(original.scalar_type());
    copies_.emplace_back(room.as_strided(original.sizes(), original.strides()), original);
    for (at::Tensor* place : places) *place = copies_.back().first;
    offset += room_for(original);
  }
}

void CheckpointWriter::save(Manifest manifest, std::function<void()> check_folder) {
  wait();
  for (const auto& [to, from] : copies_) to.copy_(from, /*non_blocking=*/true);
  rank_.synchronize();
  writing_ = std::async(std::launch::async, &CheckpointWriter::write, this, std::move(manifest),
                        std::move(check_folder));
}

void CheckpointWriter::poll() {
  if (writing_.valid() && writing_.wait_for(Seconds(0)) == std::future_status::ready) writing_.get();
}

void CheckpointWriter::wait() {
  if (writing_.valid()) writing_.get();
}

void CheckpointWriter::write(Manifest manifest, const std::function<void()>& check_folder) const {
  const c10::ParallelGuard stay_on_this_thread(true);
  const std::int64_t step = manifest.state().step();
  check_folder();
  try {
    // The export comes first: a run whose last checkpoint is there counts as finished, and writes no more.
    staged_.exported.write(folder_.latest_export());
    check_folder();  // again, since the export may have taken long
    std::vector<CheckpointStore::File> files;
    files.reserve(staged_.checkpoint.size());
    for (const TensorFile& file : staged_.checkpoint)
      files.push_back({file.name, [&file](const ByteSink& sink) { write_tensors(as_stored(file), sink); }});
    CheckpointStore(folder_.root).commit(std::move(manifest), files, keep_);
  } catch (const std::exception& error) {
    check_folder();
    throw failure("the checkpoint of step {} failed, and earlier ones are kept: {}", step, first_line(error));
  }
}

}  // namespace lockstep
