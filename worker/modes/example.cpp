#include "base/log.h"
#include "collectives/exchange.h"
#include "job/run_folder.h"
#include "loader/formats/splits.h"
#include "worker/checkpoint/tensor_files.h"
#include "worker/data/pictures.h"
#include "worker/modes/modes.h"
#include "worker/tasks/input.h"

namespace lockstep {
namespace {

// WriteExample writes one sample as a model would get it, for lockstep.export. It needs no model.
template <Split kSplit>
class WriteExample : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override {
    on_first_rank(job_.rank.host, [this] { write(); });
    return ExitCode::kDone;
  }

 private:
  void write() const {
    const Rank& rank = job_.rank;
    const Context context{
        configuration_.values, job_.registry, rank.activity, rank.device, rank.host, rank.peers, rank.cores};
    const std::string& task = context.config.task().kind();
    const TargetUse use = task == "regression" ? TargetUse::kNumbers : TargetUse::kAsStored;
    const OpenSource open = task == "video" ? open_clips : open_source;
    const Input input(context, use, open);
    const Sample sample =
        input.prepare(read_sample(input.dataset(kSplit), 0, rank.device.where()), kSplit, false);

    NamedTensors tensors;
    for (const IoSpec& spec : input.inputs())
      tensors.push_back({"input." + spec.name, sample.inputs[tensors.size()].cpu()});
    if (sample.target.defined()) tensors.push_back({kTargetField, sample.target.cpu()});
    const fs::path path = RunFolder{context.config.trainer().model_dir()}.samples() / "example.safetensors";
    make_folder(path.parent_path());
    AtomicFile file(path);
    const bool evaluates = kSplit == Split::kEval || has_evaluation_data(context, use, open);
    write_tensors(tensors, [&](std::string_view bytes) { file.write(bytes); },
                  {{"has_evaluation_data", evaluates ? "true" : "false"}});
    file.commit();
    log::info("the example is in {}", path.string());
  }

  static bool has_evaluation_data(const Context& context, TargetUse use, const OpenSource& open) {
    try {
      open(context, Split::kEval, use);
      return true;
    } catch (const NoEvaluationData&) {
      return false;
    } catch (const Error&) {
      return true;  // A run that evaluates will say what is wrong with the data.
    }
  }
};

}  // namespace

Registry::ModeEntry example_mode() {
  return {{"example", "a training sample as a model gets it, to export one with"},
          make_mode<WriteExample<Split::kTrain>>,
          Registry::ModeEntry::Evaluates::kNever};
}

Registry::ModeEntry predict_example_mode() {
  return {{"predict_example", "the same, of the samples that predict would take"},
          make_mode<WriteExample<Split::kEval>>,
          Registry::ModeEntry::Evaluates::kAtTheEnd,
          /*reads_training_data=*/false,
          /*predicts=*/true};
}

}  // namespace lockstep
