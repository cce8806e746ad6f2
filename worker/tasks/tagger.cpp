#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "loader/text/sentences.h"
#include "worker/data/open.h"
#include "worker/data/summary.h"
#include "worker/tasks/crf.h"
#include "worker/tasks/measures.h"
#include "worker/tasks/one_model_task.h"
#include "worker/tasks/tag_scores.h"
#include "worker/tasks/tasks.h"

namespace lockstep {
namespace {

constexpr std::size_t kOutputsWithCrf = 4;  // Each head outputs its emissions and the three tensors of a Crf.

std::string file_of_feature(std::size_t feature) {
  return feature == 0 ? kWordsFile : fmt::format("vocab-{}.txt", kWordFeatures.at(feature));
}

std::string file_of_tags(const std::string& head) { return "tags-" + head + ".txt"; }

// A head that is loaded keeps its numbering, whatever the tags' frequencies in this data.
void adopt_given_tags(const Context& context, const std::string& head, Vocabulary& tags) {
  const std::string weight = "heads." + head + ".weight";
  const auto excludes = [&](const std::string& pattern) {
    return matches(weight, pattern) || matches(weight, pattern + ".*");
  };
  const auto given = given_vocabulary(context, file_of_tags(head));
  if (!given || std::ranges::any_of(context.config.task().init_exclude(), excludes)) return;
  for (const std::string& tag : tags.words()) {
    if (!given->find(tag) && context.mode().reads_training_data)
      throw bad_input(
          "the weights to start from have no tag '{}'; pass --init_exclude '*s.{}' for a new head", tag,
          head);
  }
  tags = *given;
}

class Tagger : public OneModelTask {
 public:
  explicit Tagger(const Context& context) : OneModelTask(context), task_(context.config.task()) {
    // Weights that bring their vocabularies need no training data to be evaluated.
    const bool self_contained = !context.mode().reads_training_data && task_.validation_fraction() == 0 &&
                                given_vocabulary(context, file_of_feature(1));
    const TaggedText training = read(self_contained ? Split::kEval : Split::kTrain);
    heads_ = training.heads;
    lexicon_ = Lexicon::of(training, task_.vocab_size());
    ModelRequest request{task_, {task_.sequence_length(), kWordFeatures.size()}};
    for (std::size_t feature = 0; feature < kWordFeatures.size(); ++feature) {
      if (auto given = given_vocabulary(context, file_of_feature(feature)))
        lexicon_.features[feature] = *given;
      request.embeddings.push_back({kWordFeatures.at(feature), lexicon_.features[feature].size()});
    }
    for (std::size_t head = 0; head < heads_.size(); ++head) {
      adopt_given_tags(context, heads_[head], lexicon_.tags[head]);
      request.heads.push_back({heads_[head], lexicon_.tags[head].size()});
      scores_.emplace_back(lexicon_.tags[head].words());
    }
    const auto open = [&](Split source, Split use) {
      const TaggedText text = source == Split::kTrain ? training : read(source);
      if (text.heads != heads_)
        throw bad_input("the evaluation data has other columns than the training data");
      return std::make_shared<Sentences>(
          text, lexicon_,
          Sentences::Options{task_.sequence_length(), context.config.trainer().seed(),
                             use == Split::kTrain ? task_.word_dropout() : 0,
                             task_.fake_data() ? generated_count(task_, source) : 0});
    };
    Datasets datasets = open_splits(context, open);
    log_tags(training);
    start(std::move(datasets), context.registry.make_model(request, "tagger"));
  }

  Assets assets() const override {
    Assets files;
    for (std::size_t i = 0; i < kWordFeatures.size(); ++i)
      files[file_of_feature(i)] = lexicon_.features[i].text();
    for (std::size_t i = 0; i < heads_.size(); ++i) files[file_of_tags(heads_[i])] = lexicon_.tags[i].text();
    return files;
  }

 private:
  // A Head is one head's part of the outputs and the batch, without the padding that the model never saw.
  struct Head {
    at::Tensor emissions;
    at::Tensor tags;
    at::Tensor present;
    std::optional<Crf> crf;
  };

  TaggedText read(Split split) const {
    const std::vector<std::string> columns(task_.tag_columns().begin(), task_.tag_columns().end());
    if (!task_.fake_data()) return read_conll(data_path(task_), split, columns, context().read_options());
    note_generated(context().read_options(), split, "noise");
    return noise_sentences(split, task_.sequence_length(), columns);
  }

  static at::Tensor words_present(const Batch& batch) {
    return batch.field("tags").select(2, 0).ne(kPadding);
  }

  void log_tags(const TaggedText& text) const {
    for (std::size_t head = 0; head < heads_.size(); ++head) {
      const Vocabulary& tags = lexicon_.tags[head];
      std::vector<std::int64_t> counts(tags.size());
      for (const TaggedWord& word : std::views::join(text.sentences)) {
        if (const auto id = tags.find(word.tags[head])) ++counts[*id];
      }
      log_classes(counts, tags.words(), "tags in " + heads_[head]);
    }
    const std::vector<std::string>& words = lexicon_.features[0].words();
    log::info("a sample is a sentence of up to {} words, from a vocabulary of {}", task_.sequence_length(),
              some_of(words, 6));
  }

  Head head_of(const Tensors& outputs, const Batch& batch, std::size_t index) const {
    const auto head = std::span(outputs).subspan(index * (task_.use_crf() ? kOutputsWithCrf : 1));
    const at::Tensor tags =
        batch.field("tags").select(2, static_cast<std::int64_t>(index)).narrow(1, 0, head[0].size(1));
    return {head[0], tags, tags.ne(kPadding),
            task_.use_crf() ? std::optional(Crf{head[1], head[2], head[3]}) : std::nullopt};
  }

  // Returns the features, and the order that reverses each sentence and leaves its padding behind it.
  Tensors model_inputs(const Batch& batch, Split /*split*/) const override {
    const at::Tensor lengths = words_present(batch).sum(1, /*keepdim=*/true);
    std::int64_t longest = task_.sequence_length();  // On a GPU, the host would wait for the lengths.
    if (lengths.is_cpu()) longest = lengths.numel() > 0 ? lengths.max().item<std::int64_t>() : 1;
    const at::Tensor places = at::arange(longest, lengths.options());
    return {batch.field("features").narrow(1, 0, longest),
            at::where(places < lengths, lengths - 1 - places, places).unsqueeze(2)};
  }

  at::Tensor count(const Batch& batch) const override { return words_present(batch).sum(); }

  at::Tensor summed_loss(const Tensors& outputs, const Batch& batch, bool /*training*/) const override {
    Tensors losses;
    for (std::size_t index = 0; index < heads_.size(); ++index) {
      const auto [emissions, tags, present, crf] = head_of(outputs, batch, index);
      losses.push_back(crf ? crf->negative_log_likelihood(emissions, tags, present)
                           : summed_cross_entropy(emissions, tags.masked_fill(tags < 0, kNoTarget)));
    }
    return at::stack(losses).sum();
  }

  Tensors summed_measures(const Tensors& outputs, const Batch& batch) const override {
    Tensors all;
    for (std::size_t index = 0; index < heads_.size(); ++index) {
      const auto [emissions, tags, present, crf] = head_of(outputs, batch, index);
      const at::Tensor predicted =
          (crf ? crf->best_paths(emissions, present) : emissions.argmax(2)).cpu().contiguous();
      const at::Tensor actual = tags.cpu().contiguous();
      const TagScores& scores = scores_[index];
      all.push_back(at::zeros({static_cast<std::int64_t>(scores.size())}, at::kDouble));
      for (std::int64_t row = 0; row < actual.size(0); ++row) {
        std::span wanted(actual[row].const_data_ptr<std::int64_t>(), actual.size(1));
        wanted = {wanted.begin(), std::ranges::find(wanted, kPadding)};
        scores.count({predicted[row].const_data_ptr<std::int64_t>(), wanted.size()}, wanted,
                     {all.back().data_ptr<double>(), scores.size()});
      }
    }
    return all;
  }

  std::size_t measures() const override {
    std::size_t total = 0;
    for (const TagScores& scores : scores_) total += scores.size();
    return total;
  }

  // The first head's metrics stand under their plain names.
  void report(std::span<const double> sums, double words, Evaluation& evaluation) const override {
    for (std::size_t index = 0; index < heads_.size(); ++index) {
      const TagScores& scores = scores_[index];
      const auto counts = std::exchange(sums, sums.subspan(scores.size())).first(scores.size());
      std::vector<Metric> metrics = scores.f1(counts);
      if (index == 0) {
        add_accuracy(evaluation, scores.correct(counts), words);
        evaluation.metrics.insert(evaluation.metrics.end(), metrics.begin(), metrics.end());
      }
      if (heads_.size() > 1)
        metrics.insert(metrics.begin(), {"accuracy", 100 * scores.correct(counts) / words, Goal::kHigher});
      for (Metric& metric : metrics) {
        if (heads_.size() > 1) {
          metric.name = heads_[index] + "/" + metric.name;
          evaluation.metrics.push_back(metric);
        }
        evaluation.summary += fmt::format("  {} {:.2f}%", metric.name, metric.number());
      }
    }
  }

  const TaskConfig& task_;
  std::vector<std::string> heads_;
  Lexicon lexicon_;
  std::vector<TagScores> scores_;  // indexed by head
};

}  // namespace

std::unique_ptr<Task> make_tagger(const Context& context) { return std::make_unique<Tagger>(context); }

}  // namespace lockstep
