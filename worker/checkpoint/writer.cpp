#include "worker/checkpoint/writer.h"

#include <c10/util/ParallelGuard.h>

#include "base/error.h"
#include "worker/checkpoint/tensor_files.h"

namespace lockstep {
namespace {

// With the strides of the originals, so that each copy is one run of bytes. Reordering is the background's
// job.
NamedTensors staging_like(const NamedTensors& originals, Device& device) {
  const auto room_for = [](const at::Tensor& tensor) {
    return static_cast<std::int64_t>((tensor.nbytes() + 63) / 64 * 64);
  };
  std::int64_t total = 0;
  for (const NamedTensor& named : originals) total += room_for(named.tensor);
  const at::Tensor block = tensor_over(device.allocate_staging(total), {total}, at::kByte, at::kCPU);

  NamedTensors copies;
  std::int64_t offset = 0;
  for (const auto& [name, tensor] : originals) {
    const at::Tensor room = block.narrow(0, offset, room_for(tensor)).view(tensor.scalar_type());
    copies.push_back({name, room.as_strided(tensor.sizes(), tensor.strides())});
    offset += room_for(tensor);
  }
  return copies;
}

void copy_all(const NamedTensors& from, const NamedTensors& to) {
  for (std::size_t i = 0; i < from.size(); ++i)
    to[i].tensor.copy_(from[i].tensor.detach(), /*non_blocking=*/true);
}

}  // namespace

CheckpointWriter::CheckpointWriter(const Context& context, NamedTensors model, NamedTensors optimizer)
    : context_(context),
      model_(std::move(model)),
      optimizer_(std::move(optimizer)),
      model_copy_(staging_like(model_, context.device)),
      optimizer_copy_(staging_like(optimizer_, context.device)) {}

void CheckpointWriter::save(Manifest manifest) {
  wait();
  copy_all(model_, model_copy_);
  copy_all(optimizer_, optimizer_copy_);
  context_.synchronize();
  writing_ = std::async(std::launch::async, &CheckpointWriter::write, this, std::move(manifest));
}

void CheckpointWriter::poll() {
  if (writing_.valid() && writing_.wait_for(Seconds(0)) == std::future_status::ready) writing_.get();
}

void CheckpointWriter::wait() {
  if (writing_.valid()) writing_.get();
}

void CheckpointWriter::write(Manifest manifest) const {
  const c10::ParallelGuard stay_on_this_thread(true);
  const TrainerConfig& config = context_.config.trainer();
  const std::int64_t step = manifest.state().step();
  try {
    // The export comes first: a run whose last checkpoint is there counts as finished, and writes no more.
    const fs::path latest = fs::path(config.model_dir()) / "export" / "latest";
    make_folder(latest);
    AtomicFile exported(latest / kModelFile);
    write_tensors(model_copy_, [&](std::string_view bytes) { exported.write(bytes); });
    exported.commit();

    CheckpointStore(config.model_dir())
        .commit(std::move(manifest),
                {{kModelFile, [&](const ByteSink& sink) { write_tensors(model_copy_, sink); }},
                 {kOptimizerFile, [&](const ByteSink& sink) { write_tensors(optimizer_copy_, sink); }}},
                config.max_to_keep());
  } catch (const std::exception& error) {
    throw failure("the checkpoint of step {} failed, and earlier ones are kept: {}", step, first_line(error));
  }
}

}  // namespace lockstep
