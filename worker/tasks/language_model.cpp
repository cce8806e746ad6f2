#include <ATen/ops/ones_like.h>

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "loader/formats/splits.h"
#include "loader/text/corpus.h"
#include "loader/text/windows.h"
#include "proto/layers.h"
#include "worker/compile/labelled_logits.h"
#include "worker/data/open.h"
#include "worker/kernels/cross_entropy.h"
#include "worker/tasks/causality.h"
#include "worker/tasks/measures.h"
#include "worker/tasks/one_model_task.h"
#include "worker/tasks/tasks.h"

namespace lockstep {
namespace {

constexpr std::int64_t kFakeVocabulary = 10000;

// Checks an imported model's signature, and returns the number of ids that it predicts.
std::int64_t checked_ids(const Signature& model, const TaskConfig& task) {
  const bool takes_mask = model.inputs.size() == 2 && model.inputs[1].name == "attention_mask";
  const IoSpec& input = model.inputs[0];
  if ((model.inputs.size() > 1 && !takes_mask) || is_floating(input.type) || input.shape.size() != 1 ||
      model.returns_loss || !model.prediction || model.prediction->shape.size() != 2 ||
      model.prediction->shape[0] != input.shape[0] || model.prediction->shape[1] < 1) {
    throw bad_input(
        "--task {} needs a model from ids [batch, length] to logits [batch, length, ids]; export it without "
        "a loss",
        task.kind());
  }
  if (input.shape[0] >= 0 && input.shape[0] != task.sequence_length())
    throw bad_input("the model takes {} tokens, but --sequence_length is {}", input.shape[0],
                    task.sequence_length());
  const std::int64_t ids = model.prediction->shape[1];
  if (task.vocab_size() > ids)
    throw bad_input("the model has {} ids, but --vocab_size is {}", ids, task.vocab_size());
  return ids;
}

class LanguageModel : public OneModelTask {
 public:
  LanguageModel(const Context& context, bool masked) : OneModelTask(context), task_(context.config.task()) {
    const std::int64_t imported_ids =
        context.signature() != nullptr ? checked_ids(*context.signature(), task_) : 0;
    TokenWindows::Options options{task_.sequence_length(), choose_ids(imported_ids)};
    std::int64_t ids = data_ids_ = options.vocabulary_size;
    if (masked) {
      options.masking = {context.config.trainer().seed(), task_.mask_fraction(),
                         mask_token(ids, imported_ids)};
      ids = std::max(ids, options.masking->token + 1);
    }
    const auto open = [&](Split source, Split /*use*/) {
      return std::make_shared<TokenWindows>(read_runs(source, options), options);
    };
    Datasets datasets = open_splits(context, open);
    log::info("a sample is {} tokens, of {} {}", options.length, ids, vocabulary_ ? "words" : "ids");
    if (!masked && context.imported != nullptr && context.rank.host.rank() == 0 &&
        sees_later_tokens(*context.imported, options.length, ids)) {
      context.read_options().ambiguous(bad_input(
          "the model's output for a token depends on the tokens after it, so it would read its targets; "
          "give it a causal mask, or pass --task bert"));
    }
    Model model = context.imported != nullptr
                      ? *context.imported
                      : context.registry.make_model({task_, {task_.sequence_length()}, ids}, task_.kind());
    const std::int64_t outputs = imported_ids > 0 ? imported_ids : ids;
    if (context.config.runtime().own_kernels() && outputs >= kLeastVocabulary) {
      std::optional<Graph> training = with_token_loss(model.training, outputs, /*counts_hits=*/false);
      std::optional<Graph> evaluation = with_token_loss(model.evaluation, outputs, /*counts_hits=*/true);
      if (training && evaluation) {
        graphs_have_loss_ = true;
        model.training = std::move(*training);
        model.evaluation = std::move(*evaluation);
      }
    }
    start(std::move(datasets), model);
  }

  std::int64_t class_count() const override { return data_ids_; }
  Assets assets() const override {
    return vocabulary_ ? Assets{{kWordsFile, vocabulary_->text()}} : Assets();
  }

 private:
  // Returns how many ids the data uses. For text, it also settles the vocabulary.
  std::int64_t choose_ids(std::int64_t imported_ids) {
    const std::int64_t limit = task_.vocab_size() > 0 ? task_.vocab_size() : imported_ids;
    if (task_.fake_data()) return limit > 0 ? limit : kFakeVocabulary;
    const bool has_training =
        context().mode().reads_training_data || task_.validation_fraction() > 0 ||
        !files_of(data_path(task_), Split::kTrain, {""}, context().read_options()).empty();
    const Corpus training = corpus(has_training ? Split::kTrain : Split::kEval);
    if (!training.is_text()) {
      if (!task_.vocab_file().empty()) throw bad_input("--vocab_file has no effect on token files");
      if (limit > 0) return limit;
      const ResumeInfo* run = context().resume;
      return run != nullptr && run->classes > 0 ? run->classes
                                                : std::max(training.count_ids(), count_evaluation_ids());
    }
    vocabulary_ = given_vocabulary(context(), kWordsFile);
    if (!vocabulary_) {
      vocabulary_ = corpus(Split::kTrain).vocabulary(limit);
      if (imported_ids > 0 && task_.vocab_size() == 0) check_numbering(imported_ids);
    }
    if (limit > 0 && vocabulary_->size() > limit)
      throw bad_input("the vocabulary has {} words, but the model has room for {}", vocabulary_->size(),
                      limit);
    return vocabulary_->size();
  }

  Corpus corpus(Split split) const { return {data_path(task_), split, context().read_options()}; }

  // A model with exactly as many ids as the text has words was made for it. Any other has its own tokenizer.
  void check_numbering(std::int64_t imported_ids) const {
    if (corpus(Split::kTrain).vocabulary(0).size() == imported_ids) return;
    context().read_options().ambiguous(
        bad_input("the text's words would be numbered by their frequency, which a pretrained model knows "
                  "nothing of; give it token "
                  "files from its own tokenizer or a --vocab_file, or pass --vocab_size {} to train it on "
                  "that numbering",
                  imported_ids));
  }

  // The evaluation ids count in every mode, so that all modes build the same model.
  std::int64_t count_evaluation_ids() const {
    if (files_of(data_path(task_), Split::kEval, {".npy", ".bin"}, context().read_options()).empty())
      return 0;
    return corpus(Split::kEval).count_ids();
  }

  std::int64_t mask_token(std::int64_t ids, std::int64_t imported_ids) const {
    if (vocabulary_ && task_.mask_token() >= 0) throw bad_input("--mask_token has no effect on text");
    if (vocabulary_) return vocabulary_->id_of(kMaskWord);
    const std::int64_t token = task_.mask_token() >= 0 ? task_.mask_token() : task_.fake_data() ? 0 : ids;
    if (imported_ids > 0 && token >= imported_ids)
      throw bad_input("say which of the model's {} ids is the mask, with --mask_token", imported_ids);
    return token;
  }

  std::vector<Column> read_runs(Split split, const TokenWindows::Options& options) const {
    if (task_.fake_data()) {
      note_generated(context().read_options(), split, "noise");
      return noise_tokens(split, generated_count(task_, split), options);
    }
    const Corpus files = corpus(split);
    if (files.is_text() != vocabulary_.has_value())
      throw bad_input("{} has text for one split, and token files for the other", data_path(task_).string());
    return vocabulary_ ? std::vector{files.encode(*vocabulary_)} : files.tokens();
  }

  Tensors model_inputs(const Batch& batch, Split /*split*/) const override {
    Tensors inputs = token_inputs(batch);
    if (graphs_have_loss_) inputs.push_back(batch.field(kTargetField));
    return inputs;
  }

  Tensors token_inputs(const Batch& batch) const {
    const Signature* model = context().signature();
    const at::Tensor& ids = batch.field("input_ids");
    if (model == nullptr) return {ids};
    Tensors inputs{ids.to(scalar_type(model->inputs[0].type), /*non_blocking=*/false, /*copy=*/true)};
    if (model->inputs.size() == 2) {
      const Element type = model->inputs[1].type;
      inputs.push_back(at::ones_like(ids, is_floating(type) ? context().weight_type() : scalar_type(type)));
    }
    return inputs;
  }

  at::Tensor count(const Batch& batch) const override {
    return batch.field(kTargetField).ne(kNoTarget).sum();
  }

  at::Tensor summed_loss(const Tensors& outputs, const Batch& batch, bool /*training*/) const override {
    if (graphs_have_loss_) return outputs[0];
    const at::Tensor& targets = batch.field(kTargetField);
    if (context().config.runtime().own_kernels() && suits_wide_cross_entropy(outputs[0]))
      return wide_cross_entropy(outputs[0].flatten(0, 1), targets.flatten());
    return summed_cross_entropy(outputs[0], targets);
  }

  Tensors summed_measures(const Tensors& outputs, const Batch& batch) const override {
    if (graphs_have_loss_) return {outputs[1]};
    return {outputs[0].argmax(-1).eq(batch.field(kTargetField)).sum()};
  }
  std::size_t measures() const override { return 1; }

  void report(std::span<const double> sums, double tokens, Evaluation& evaluation) const override {
    const double perplexity = std::exp(-evaluation.score);
    evaluation.metrics.push_back({"perplexity", perplexity, Goal::kLower});
    evaluation.summary += fmt::format("  perplexity {:.2f}", perplexity);
    add_accuracy(evaluation, sums[0], tokens);
    evaluation.rank_by("perplexity");
  }

  const TaskConfig& task_;
  std::int64_t data_ids_ = 0;             // This count leaves out a mask token that is added.
  std::optional<Vocabulary> vocabulary_;  // Only text has a vocabulary.
  bool graphs_have_loss_ = false;         // With the loss in the graphs, the logits never exist whole.
};

}  // namespace

std::unique_ptr<Task> make_causal_language_model(const Context& context) {
  return std::make_unique<LanguageModel>(context, false);
}

std::unique_ptr<Task> make_masked_language_model(const Context& context) {
  return std::make_unique<LanguageModel>(context, true);
}

}  // namespace lockstep
