#pragma once

#include "worker/graph/graph.h"

namespace lockstep {

// TermKind says how a loss term over the whole batch follows from its values on the micro-batches.
enum class TermKind : std::uint8_t {
  kMeanOverSamples,
  kSumOverCount,  // An example is a mean over the labels that are not ignored.
  kSum,
  kConstant,  // A constant term, such as a weight penalty, is the same for any batch.
};

// A SplitLoss is a graph whose loss is split into additive terms. Its outputs are each term's value, then the
// count of each kSumOverCount term, and then the original graph's second output, if that is kept.
struct SplitLoss {
  Graph graph;
  std::vector<TermKind> terms;
  // If set, the loss has one cross-entropy, and three outputs follow the counts: its sum without class
  // weights or smoothing, the number of correct predictions, and the number of labels.
  bool has_scores = false;
  bool scores_tokens = false;  // If set, the scores count tokens rather than the pixels of an image.
  // If set, a mean cross-entropy enters the loss in some other way than as a scaled term of a sum.
  bool hides_a_term = false;

  std::size_t counts() const;
};

// LossExtras selects what a SplitLoss outputs besides the loss.
struct LossExtras {
  bool scores = false;
  bool prediction = false;
};

// An AddNode adds a node to a graph, and returns its result.
using AddNode = std::function<Value(std::string op, std::vector<Argument> arguments)>;

// Adds nodes that tell, for each label, whether it is not `ignored` and has the largest score along `dim`.
// The labelled_logits pass matches exactly these nodes.
Value add_hits(const AddNode& add, const Argument& scores, const Argument& labels, const Argument& ignored,
               std::int64_t dim);

// Finds the mean cross-entropies and NLLs in the first output, through sums and through factors that do not
// depend on the batch.
SplitLoss split_loss(Graph graph, LossForm form, LossExtras extras);

// Returns a graph that computes only the counts, without side effects. If the counts depend on random
// numbers, it keeps all of the full graph's random operators, so one seed gives both the same numbers.
Graph counting_graph(const SplitLoss& loss);

struct Logits {
  Graph graph;  // The graph's only output is the logits.
  double label_smoothing;
};

// Returns the graph up to its logits if its loss is only the mean cross-entropy of [batch, classes] with its
// last input, without class weights. Returns nothing otherwise.
std::optional<Logits> logits_of_plain_loss(Graph graph);

}  // namespace lockstep
