#include "worker/checkpoint/writer.h"

#include <c10/util/ParallelGuard.h>

#include <algorithm>
#include <deque>

#include "base/error.h"
#include "job/run_folder.h"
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

void naming_the_step(std::int64_t step, const std::function<void()>& check_folder,
                     const std::function<void()>& write) {
  check_folder();
  try {
    write();
  } catch (const std::exception& error) {
    check_folder();
    if (exit_code_of(error) == ExitCode::kRankLost) throw;
    throw failure("the checkpoint of step {} failed, and earlier ones are kept: {}", step, first_line(error));
  }
}

}  // namespace

CheckpointWriter::CheckpointWriter(const Rank& rank, Settings settings, Contents contents)
    : rank_(rank), settings_(std::move(settings)), contents_(std::move(contents)) {
  plan_copies();
}

std::size_t CheckpointWriter::group_of(const std::string& name) const {
  const auto& gather_groups = contents_.gather_groups;
  const auto found = std::ranges::find_if(
      gather_groups, [&](const GatherGroup& group) { return group.names.contains(name); });
  return found == gather_groups.end() ? 0 : found - gather_groups.begin() + 1;
}

// Copies keep the originals' strides, so that each is one run of bytes. The background thread reorders them.
void CheckpointWriter::plan_copies() {
  // A tensor that appears in several places is copied once.
  std::map<std::pair<std::size_t, const void*>, std::vector<at::Tensor*>> users;
  for (auto* files : {&contents_.checkpoint, &contents_.exported.files}) {
    for (TensorFile& file : *files) {
      for (auto& [name, tensor] : file.tensors) {
        const auto holds = [&held = tensor](const at::Tensor& constant) {
          return constant.is_cpu() && constant.is_alias_of(held);
        };
        if (std::ranges::none_of(contents_.constant, holds))
          users[{group_of(name), tensor.numel() > 0 ? tensor.const_data_ptr() : &tensor}].push_back(&tensor);
      }
    }
  }
  std::int64_t total = 0;
  for (const auto& [key, places] : users) total += room_for(*places[0]);
  buffered_ = static_cast<double>(total) <= settings_.buffer_bytes;
  if (!buffered_) return;

  const at::Tensor block = tensor_over(rank_.device.allocate_staging(total), {total}, at::kByte, at::kCPU);
  std::int64_t offset = 0;
  for (const auto& [key, places] : users) {
    const at::Tensor original = *places[0];
    const at::Tensor room = block.narrow(0, offset, room_for(original)).view(original.scalar_type());
    copies_.emplace_back(room.as_strided(original.sizes(), original.strides()), original, key.first);
    for (at::Tensor* place : places) *place = copies_.back().to;
    offset += room_for(original);
  }
}

void CheckpointWriter::copy_to_buffer() const {
  for (std::size_t group = 0; group <= contents_.gather_groups.size(); ++group) {
    if (group > 0) contents_.gather_groups[group - 1].collect();
    for (const Copy& copy : copies_) {
      if (copy.group == group) copy.to.copy_(copy.from, /*non_blocking=*/true);
    }
  }
}

void CheckpointWriter::save(Manifest manifest, const std::function<void()>& check_folder,
                            const std::string& state_file) {
  wait();
  const std::int64_t step = manifest.state().step();
  if (buffered_) copy_to_buffer();
  if (!settings_.survivor) rank_.synchronize();
  std::shared_ptr<Draft> draft;
  if (!buffered_) naming_the_step(step, check_folder, [&] { draft = write_files(check_folder); });
  writing_ = std::async(std::launch::async, [=, this, draft = std::move(draft)]() mutable {
    const c10::ParallelGuard stay_on_this_thread(true);
    naming_the_step(step, check_folder, [&] {
      const std::shared_ptr<Draft> written = draft ? std::move(draft) : write_files(check_folder);
      if (!state_file.empty()) written->append(std::string(kStateFile), state_file);
      CheckpointStore(settings_.folder.root).commit(manifest, *written, settings_.keep);
    });
  });
}

void CheckpointWriter::poll() {
  if (writing_.valid() && writing_.wait_for(Seconds(0)) == std::future_status::ready) writing_.get();
}

void CheckpointWriter::wait() {
  if (writing_.valid()) writing_.get();
}

std::shared_ptr<CheckpointWriter::Draft> CheckpointWriter::write_files(
    const std::function<void()>& check_folder) const {
  // The export comes first, since a run with its last checkpoint counts as finished and writes no more. A
  // survivor skips it for speed, except at the first checkpoint, since readers need its vocabularies.
  if (!settings_.survivor || checkpoints_in(settings_.folder.root).empty())
    contents_.exported.write(settings_.folder.latest_export());
  check_folder();  // The export may have taken long, so the folder is checked again.

  auto draft = std::make_shared<Draft>(CheckpointStore(settings_.folder.root), settings_.survivor);
  std::map<std::string, std::deque<NamedTensor>> unwritten;  // keyed by file name
  for (std::size_t group = 0; group <= contents_.gather_groups.size(); ++group) {
    if (group > 0 && !buffered_) contents_.gather_groups[group - 1].collect();
    for (const TensorFile& file : contents_.checkpoint) {
      const auto sink = [&](std::string_view bytes) { draft->append(file.name, bytes); };
      std::deque<NamedTensor>& rest = unwritten[file.name];
      if (group == 0) {
        NamedTensors tensors = as_stored(file);
        sink(arrange_for_file(tensors, file.metadata));
        rest.assign(tensors.begin(), tensors.end());
      }
      for (; !rest.empty() && (buffered_ || group_of(rest.front().name) <= group); rest.pop_front())
        stream_bytes(rest.front().tensor, sink);
    }
  }
  return draft;
}

}  // namespace lockstep
