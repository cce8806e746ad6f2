#include <algorithm>
#include <deque>

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/modes/modes.h"
#include "worker/modes/stored_run.h"
#include "worker/report/predictions.h"
#include "worker/train/evaluation_batches.h"

namespace lockstep {
namespace {

class Predict : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override {
    Communicator& host = job_.rank.host;
    open_with_weights(run_, configuration_, job_, "predicting with");
    Predictor* predictor = run_->task().predictor();
    if (predictor == nullptr) {
      throw AgreedError(ExitCode::kBadInput,
                        "--mode predict needs a model that returns a prediction for each sample, and --task "
                        "classification, regression, video or custom");
    }
    on_first_rank(host, [&] { make_folder(run_->folder().root); });

    const Signature* model = run_->context().signature();
    const bool one_by_one = is_ragged(samples().fields()) && model != nullptr && model->prediction &&
                            std::ranges::count(model->prediction->shape, -1) > 0;
    if (one_by_one) log::info("the output's size varies, so each sample goes alone, and none is padded");

    job_.rank.activity.enter(Phase::kEvaluation);
    const auto collect = [&](const std::vector<SliceResult>& results) {
      const std::vector<Tensors> rows = gather_rows(host, results);
      on_first_rank(host, [&] { write(rows, *predictor); });
    };
    const auto finished = for_each_evaluation_batch(
        *run_, samples(), {std::bind_front(&Predictor::predict, predictor), collect, one_by_one});
    if (!finished) {
      log::info("stopped on request; nothing was written");
      return ExitCode::kStopped;
    }
    job_.rank.activity.enter(Phase::kCheckpoint);
    on_first_rank(host, [&] {
      for (PredictionFile& file : files_) file.commit();
      for (PredictionTable& table : tables_) table.commit();
    });
    log::info("{} in {}{}", count_of(samples().size(), "prediction"),
              path_of("predictions.safetensors", 0).string(), tables_.empty() ? "" : " and .csv");
    return ExitCode::kDone;
  }

 private:
  const Dataset& samples() const { return run_->task().dataset(Split::kEval); }

  fs::path path_of(const char* name, int member) const {
    return run_->folder().root / member_file(name, member, member_count(run_->context().config));
  }

  // Writes the next rows, which are indexed by member and then by rank.
  void write(const std::vector<Tensors>& members, const Predictor& predictor) {
    for (std::size_t rank = 0; rank < members.front().size(); ++rank) {
      Tensors rows;
      for (const Tensors& member : members) rows.push_back(member[rank]);
      write_slice(rows, predictor);
    }
  }

  void write_slice(const Tensors& rows, const Predictor& predictor) {
    std::vector<std::string> names;
    for (const std::int64_t end = written_ + rows.front().size(0); written_ < end; ++written_) {
      const std::string file = samples().file_of(written_);
      names.push_back(file.empty() ? std::to_string(written_) : file);
    }
    for (int member = 0; member < std::ssize(rows); ++member) {
      if (member == std::ssize(files_)) files_.emplace_back(path_of("predictions.safetensors", member));
      files_[member].add(rows[member]);
      const at::Tensor probabilities = predictor.probabilities(rows[member]);
      if (!probabilities.defined()) continue;
      if (member == std::ssize(tables_))
        tables_.emplace_back(path_of("predictions.csv", member), run_->task().class_names(),
                             run_->task().multi_label());
      tables_[member].add(names, probabilities);
    }
  }

  std::unique_ptr<Run> run_;
  // Rank 0 holds a file and a table for each member.
  std::deque<PredictionFile> files_;
  std::deque<PredictionTable> tables_;
  std::int64_t written_ = 0;
};

void check_prediction(const Configuration& configuration) {
  configuration.require(!configuration.values.task().skip_bad_files(), "skip_bad_files",
                        "--mode predict has a row for every sample");
}

}  // namespace

Registry::ModeEntry predict_mode() {
  return {{"predict", "the model's output for each evaluation sample, which needs no label",
           "target_accuracy early_stopping_patience", check_prediction},
          make_mode<Predict>,
          Registry::ModeEntry::Evaluates::kAtTheEnd,
          /*reads_training_data=*/false,
          /*predicts=*/true};
}

}  // namespace lockstep
