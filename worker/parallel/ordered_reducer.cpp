#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "worker/core/parallel_for.h"
#include "worker/parallel/gradient_views.h"
#include "worker/parallel/reducer.h"
#include "worker/parallel/sum_tree.h"

namespace lockstep {
namespace {

// An exchange has this many elements, which bounds the receive buffer and shows progress on a slow link.
constexpr std::int64_t kPieceLength = 4 << 20;

std::vector<Block> all_blocks(const ParameterStore& store) {
  std::vector<Block> blocks = gradient_blocks(store, store.slots());
  std::ranges::copy(buffer_change_blocks(store), std::back_inserter(blocks));
  return blocks;
}

at::Tensor piece_of(const at::Tensor& flat, Range piece) { return flat.narrow(0, piece.begin, piece.size); }

class OrderedReducer : public Reducer {
 public:
  OrderedReducer(const ParameterStore& store, const Rank& rank, const Slices& slices, const StepSums& total);

  void begin_slice() override;
  void backward(const at::Tensor& loss, int chunk, bool last) override;
  void end_slice(const SliceOutcome& outcome) override;
  void add_slices(Range slices) override;
  void finish() override;

 private:
  // Each thread fills a workspace of its own.
  struct Workspace {
    StepSums sums;
    GradientViews gradients;
    at::Tensor block_squares;
  };

  void take_adopted_gradients(const std::function<void(std::size_t leaf, const at::Tensor&)>& use) const;
  void add_piece(Range slices, Range piece) const;
  void exchange(Range piece) const;

  const ParameterStore& store_;
  Rank rank_;
  SumTree tree_;
  DeviceArray<Block> blocks_;
  std::vector<Tensors> leaves_;        // indexed by chunk
  std::vector<Workspace> workspaces_;  // The first workspace lies in the total's memory.
  Tensors partial_sums_;               // This is the tree's stack.
  at::Tensor received_;                // Each place on the stack gets a piece from each rank.
};

OrderedReducer::OrderedReducer(const ParameterStore& store, const Rank& rank, const Slices& slices,
                               const StepSums& total)
    : store_(store),
      rank_(rank),
      tree_(slices),
      blocks_(all_blocks(store), rank.device.where()),
      leaves_(store.vmap_chunks()) {
  const at::Tensor& flat = total.flat;
  while (workspaces_.size() < store.slice_flats().size()) {
    const StepSums sums =
        workspaces_.empty() ? total : StepSums::over(flat.new_zeros(flat.sizes()), store, slices);
    workspaces_.push_back({sums, GradientViews(store, sums),
                           flat.new_zeros({blocks_.size() / store.members(), store.members()}, at::kDouble)});
  }
  for (std::size_t slot = 0; slot < store.slots().size(); ++slot) {
    for (std::size_t chunk = 0; const ParameterStore::Leaf& leaf : store.leaves(slot)) {
      leaves_[chunk++].push_back(leaf.parameter);
      // The hook shows the watchdog a long backward's progress.
      if (!store.has_adopted())
        leaf.parameter.register_hook([this](const at::Tensor&) { rank_.activity.heartbeat().beat(); });
    }
  }
  for (int place = 0; place < tree_.most_held; ++place)
    partial_sums_.push_back(flat_zeros(rank, flat.numel(), flat.scalar_type()));
  const std::int64_t piece = std::min(flat.numel(), divide_up(kPieceLength, slices.ranks) * slices.ranks);
  if (slices.ranks > 1) received_ = flat.new_empty({tree_.most_left, piece});
}

// Each slice starts from the buffers of the step before, as a rank of its own would.
void OrderedReducer::begin_slice() {
  workspaces_[parallel_index()].gradients.reset();
  take_adopted_gradients([](std::size_t, const at::Tensor&) {});
  for (const auto kind : kChangedByForward)
    store_.slice_flats()[parallel_index()][kind].copy_(store_.flats()[kind]);
}

void OrderedReducer::take_adopted_gradients(
    const std::function<void(std::size_t, const at::Tensor&)>& use) const {
  for (std::size_t leaf = 0; store_.has_adopted() && leaf < store_.slots().size() * leaves_.size(); ++leaf)
    use(leaf, std::exchange(leaves_[leaf % leaves_.size()][leaf / leaves_.size()].mutable_grad(), {}));
}

// Threads share the leaves, so no gradient may accumulate in them. A Python module runs on one thread, and
// its hooks and checkpoints may need a plain backward.
void OrderedReducer::backward(const at::Tensor& loss, int chunk, bool /*last*/) {
  if (!loss.requires_grad()) return;
  if (store_.has_adopted()) return loss.backward();
  GradientViews& views = workspaces_[parallel_index()].gradients;
  const GradientBuffers in_workspace = views.lend_to_kernels();
  const Tensors gradients = torch::autograd::grad({loss}, leaves_[chunk], {}, /*retain_graph=*/false,
                                                  /*create_graph=*/false, /*allow_unused=*/true);
  for (std::size_t slot = 0; slot < gradients.size(); ++slot)
    views.accumulate((slot * leaves_.size()) + chunk, gradients[slot]);
}

void OrderedReducer::end_slice(const SliceOutcome& outcome) {
  Workspace& local = workspaces_[parallel_index()];
  take_adopted_gradients(std::bind_front(&GradientViews::accumulate, &local.gradients));
  for (std::size_t leaf = 0; leaf < local.gradients.size(); ++leaf) {
    if (!local.gradients.has_begun(leaf)) local.gradients.mark_unused(leaf);
  }
  local.sums.note_changes(store_.flats(), store_.slice_flats()[parallel_index()], outcome.share);
  rank_.device.kernels().sum_squares(dtype_of(local.sums.flat), local.sums.flat.data_ptr(),
                                     {blocks_.data(), blocks_.size()}, local.block_squares.data_ptr<double>(),
                                     rank_.device.stream());
  local.sums.note_outcome(outcome, local.block_squares);
}

void OrderedReducer::add_slices(Range slices) {
  const auto threads = static_cast<int>(slices.size);
  parallel_for(threads,
               [&](int index) { add_piece(slices, share_of(partial_sums_[0].numel(), threads, index)); });
}

void OrderedReducer::add_piece(Range slices, Range piece) const {
  for (std::int64_t index = 0; index < slices.size; ++index) {
    const auto [place, additions] = tree_.by_slice[slices.begin + index];
    at::Tensor top = piece_of(workspaces_[index].sums.flat, piece);
    if (additions == 0) piece_of(partial_sums_[place], piece).copy_(top);
    for (int below = place - 1; below >= place - additions; --below)
      top = piece_of(partial_sums_[below], piece).add_(top);
  }
}

void OrderedReducer::finish() {
  rank_.activity.enter(Phase::kCollectives);
  const at::Tensor& total = workspaces_[0].sums.flat;
  if (!received_.defined()) {
    total.copy_(partial_sums_[0]);
    return;
  }
  for (std::int64_t begin = 0; begin < total.numel(); begin += received_.size(1))
    exchange({begin, std::min(received_.size(1), total.numel() - begin)});
  rank_.peers.wait(rank_.device.stream());
}

// Each rank finishes the tree for its part of the piece.
void OrderedReducer::exchange(Range piece) const {
  Communicator& peers = rank_.peers;
  for (int place = 0; place < tree_.most_left; ++place)
    peers.all_to_all(buffer_of(piece_of(partial_sums_[place], piece)), received_[place].data_ptr(),
                     rank_.device.stream());
  peers.wait(rank_.device.stream());

  Tensors stack;
  for (const auto [rank, place, additions] : tree_.subtrees) {
    stack.push_back(piece_of(received_[place], share_of(piece.size, peers.size(), rank)));
    for (int i = 0; i < additions; ++i, stack.pop_back()) stack[stack.size() - 2].add_(stack.back());
  }
  const at::Tensor total = piece_of(workspaces_[0].sums.flat, piece);
  piece_of(total, share_of(piece.size, peers.size(), peers.rank())).copy_(stack.front());
  peers.all_gather(buffer_of(total), rank_.device.stream());
}

}  // namespace

std::unique_ptr<Reducer> make_ordered_reducer(const ParameterStore& store, const Gradients& gradients,
                                              const Rank& rank, const Slices& slices) {
  return std::make_unique<OrderedReducer>(store, rank, slices, gradients.sums());
}

}  // namespace lockstep
