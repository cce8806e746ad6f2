#pragma once

#include "worker/graph/graph.h"

namespace lockstep {

// How an addend of a loss follows from the micro-batches' own values of it.
enum class TermKind : std::uint8_t {
  kMeanOverSamples,
  kSumOverCount,  // as a mean over the labels that are not ignored
  kSum,
  kConstant,  // the same for any batch, as a penalty on the weights
};

// A graph whose loss is taken apart into addends. Its outputs are each term's value, then the count of each
// term that is a kSumOverCount, and then the graph's former second output, if it is kept.
struct SplitLoss {
  Graph graph;
  std::vector<TermKind> terms;
  // If the loss is one cross-entropy, three more outputs that follow the counts: its plain sum, without
  // weights or smoothing; the labels that were predicted; and all labels.
  bool has_scores = false;
  bool scores_tokens = false;  // and not the pixels of an image
  // Whether a mean cross-entropy goes into the loss in another way than as a multiple in a sum.
  bool hides_a_term = false;

  std::size_t counts() const;
};

// What a SplitLoss gives besides the loss.
struct LossExtras {
  bool scores = false;
  bool prediction = false;
};

// Adds a node to some graph, and returns its result.
using AddNode = std::function<Value(std::string op, std::vector<Argument> arguments)>;

// For each label, whether it is not `ignored` and has the largest score along `dim`. The pass that joins a
// head with its loss knows these nodes.
Value add_hits(const AddNode& add, const Argument& scores, const Argument& labels, const Argument& ignored,
               std::int64_t dim);

// Finds the mean cross-entropies and NLLs in the first output, through sums and through factors that do not
// depend on the batch.
SplitLoss split_loss(Graph graph, LossForm form, LossExtras extras);

// The counts alone, without side effects. If they depend on random numbers, it draws all that the whole graph
// does, so that from one seed both get the same.
Graph counting_graph(const SplitLoss& loss);

struct Logits {
  Graph graph;  // gives them as its one output
  double label_smoothing;
};

// For a graph whose loss is nothing but the mean cross-entropy of [batch, classes] with its last input,
// without class weights. Otherwise nothing.
std::optional<Logits> logits_of_plain_loss(Graph graph);

}  // namespace lockstep
