#include "worker/train/replicated_state.h"

#include <algorithm>

#include "base/checksum.h"
#include "collectives/exchange.h"
#include "worker/checkpoint/tensor_files.h"

namespace lockstep {
namespace {

fs::path weights_file_at(const fs::path& path) {
  if (!fs::is_directory(path)) return path;
  for (const fs::path& folder : {path, path / "latest", path / "export" / "latest"}) {
    if (fs::exists(folder / kModelFile)) return folder / kModelFile;
  }
  throw bad_input("--init_checkpoint: {} holds no {}", path.string(), kModelFile);
}

void append(NamedTensors& all, const std::string& prefix, const NamedTensors& some) {
  for (const auto& [name, tensor] : some) all.push_back({prefix + name, tensor});
}

}  // namespace

ReplicatedState::ReplicatedState(const Context& context, std::vector<Learner*> learners)
    : context_(context), learners_(std::move(learners)) {}

NamedTensors ReplicatedState::model_tensors() const {
  NamedTensors all;
  for (const Learner* learner : learners_) append(all, learner->prefix, learner->replica.tensors());
  return all;
}

NamedTensors ReplicatedState::optimizer_tensors() const {
  NamedTensors all;
  for (const Learner* learner : learners_) append(all, learner->prefix, learner->optimizer.tensors());
  return all;
}

std::optional<Manifest> ReplicatedState::find_checkpoint() {
  context_.activity.enter(Phase::kCheckpoint);
  on_first_rank(context_.host,
                [&] { found_ = CheckpointStore(context_.config.trainer().model_dir()).newest(); });
  const std::string text = broadcast_text(context_.host, found_ ? seal_manifest(found_->manifest) : "");
  return text.empty() ? std::nullopt : std::optional(open_manifest(text));
}

void ReplicatedState::load_found() {
  load([&] {
    if (!found_) throw std::logic_error("no checkpoint was found");
    const TrainerConfig& config = context_.config.trainer();
    const auto load_file = [&](std::string_view name, const NamedTensors& targets, Match match) {
      load_tensors(found_->files[std::string(name)], (found_->folder / name).string(), targets, match);
    };
    load_file(kModelFile, model_tensors(), Match::kExactly);
    if (config.mode() == "eval") return;
    // An allowed change, of the optimizer say, may need state that was never stored. That starts at zero.
    load_file(kOptimizerFile, optimizer_tensors(),
              config.allow_change().empty() ? Match::kExactly : Match::kWhatIsThere);
  });
}

void ReplicatedState::load_first() {
  load([&] {
    if (const std::string& source = context_.config.task().init_checkpoint(); !source.empty()) {
      const fs::path file = weights_file_at(source);
      load_tensors(read_file(file), file.string(), model_tensors(), Match::kExactly);
    } else {
      for (Learner* learner : learners_)
        learner->replica.initialise(context_.config.trainer().seed(), learner->prefix);
    }
  });
}

void ReplicatedState::load(const std::function<void()>& on_rank_zero) {
  context_.activity.enter(Phase::kCheckpoint);
  for (Learner* learner : learners_) learner->optimizer.reset();
  on_first_rank(context_.host, on_rank_zero);
  found_.reset();
  for (const Learner* learner : learners_) {
    for (const Tensors& buffers : {learner->replica.flat_buffers(), learner->optimizer.flat_buffers()}) {
      for (const at::Tensor& buffer : buffers)
        context_.peers.broadcast(buffer_of(buffer), 0, context_.device.stream());
    }
  }
  context_.peers.wait(context_.device.stream());
  context_.synchronize();
}

void ReplicatedState::verify(std::int64_t step) {
  if (context_.host.size() == 1) return;
  context_.synchronize();
  Checksum checksum;
  for (const Learner* learner : learners_) {
    for (const at::Tensor& buffer : learner->replica.flat_buffers()) checksum.add(bytes_of(buffer.cpu()));
  }
  if (const auto odd = odd_one_out(context_.host, checksum.hex())) {
    throw AgreedError(
        ExitCode::kFailed,
        fmt::format(
            "rank {} on {}, step {}: its replica has drifted from that of rank {} (checksum {}, not {}); "
            "nothing was saved since the last check",
            odd->rank, odd->host, step, odd->usual_rank, odd->text, odd->usual_text));
  }
}

void ReplicatedState::save(const std::function<Manifest()>& manifest) {
  if (context_.host.rank() != 0) return;
  if (!writer_) writer_.emplace(context_, model_tensors(), optimizer_tensors());
  writer_->save(manifest());
}

void ReplicatedState::check_saves() {
  if (writer_) writer_->poll();
}

void ReplicatedState::finish_saves() {
  context_.activity.enter(Phase::kCheckpoint);
  on_first_rank(context_.host, [&] {
    if (writer_) writer_->wait();
  });
}

}  // namespace lockstep
