#include "worker/kernels/sweep.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <array>

#include "worker/kernels/tile_program.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/sweep.cpp"
#include <hwy/foreach_target.h>  // Highway re-includes this file for each instruction set.

#include "worker/kernels/activations-inl.h"

// A tile is one vector wide, and its rows take half of the registers. A band is one row of tiles.
HWY_BEFORE_NAMESPACE();
namespace lockstep::sweep::HWY_NAMESPACE {
namespace {

using namespace vectors::HWY_NAMESPACE;
using std::int64_t;

// Float64 (for checking) and SSE2 (for old CPUs) get short tiles, as tall ones would double the compile time.
template <typename T>
constexpr int kTileRows = sizeof(T) == sizeof(double) || HWY_TARGET > HWY_AVX2 ? 4
                          : kHas32Registers                                    ? 16
                                                                               : 8;
// Prefetching reaches this far beyond the next band, since a narrow band takes less time than a memory read.
constexpr int64_t kLinesAhead = 32;
// Columns are summed in T over this many bands, and then in double.
constexpr int kBandsPerSum = 32;

template <typename T, int kRows>
using Tile = std::array<Vector<T>, kRows>;

// A Scratch says where a tile lies. In a tensor, `data` points to the band's first tile.
template <typename T>
struct Scratch {
  T* data = nullptr;
  int64_t row_stride = kLanes<T>;
  int64_t column_stride = 0;

  T* at(int64_t column) const { return data + (column * column_stride); }
};

// Computes tile = function(tile, b, c). The compiler drops the loads that `function` ignores.
template <typename T, std::size_t kRows>
HWY_INLINE void map(std::array<Vector<T>, kRows>& tile, const Scratch<T>& b, const Scratch<T>& c,
                    int64_t column, const auto& function) {
  const T* of_b = b.at(column);
  const T* of_c = c.at(column);
  if (b.row_stride == 0 && c.row_stride == 0) {
    LOCKSTEP_UNROLL for (auto& a : tile) {
      a = function(a, hn::LoadU(Tag<T>(), of_b), hn::LoadU(Tag<T>(), of_c));
    }
    return;
  }
  LOCKSTEP_UNROLL for (auto& a : tile) {
    a = function(a, hn::LoadU(Tag<T>(), of_b), hn::LoadU(Tag<T>(), of_c));
    of_b += b.row_stride;
    of_c += c.row_stride;
  }
}

// Computes tile = kSecond(tile, kFirst(tile)). In one stage, the core could not look far enough ahead.
template <auto kFirst, auto kSecond, typename Vector, std::size_t kRows>
HWY_INLINE void map_in_stages(std::array<Vector, kRows>& tile) {
  constexpr std::size_t kAtOnce = std::min<std::size_t>(kRows, kHas32Registers ? 8 : 4);
  LOCKSTEP_UNROLL for (std::size_t top = 0; top < kRows; top += kAtOnce) {
    std::array<Vector, kAtOnce> between;
    LOCKSTEP_UNROLL for (std::size_t i = 0; i < kAtOnce; ++i) between[i] = kFirst(tile[top + i]);
    LOCKSTEP_UNROLL for (std::size_t i = 0; i < kAtOnce; ++i) {
      tile[top + i] = kSecond(tile[top + i], between[i]);
    }
  }
}

template <typename T>
class Sweep {
 public:
  explicit Sweep(const Args<T>& args)
      : job_(args),
        width_(args.sizes[0]),
        sum_length_(std::max(kTileLength, divide_up(width_, kLanes<T>) * kLanes<T>)),
        slots_(args.formula->steps().size()),
        tiles_(hwy::AllocateAligned<T>(slots_.size() * kTileLength)),
        inputs_(args.inputs.size()),
        outputs_(args.outputs.size()),
        sums_(args.sums.size()) {
    for (std::size_t step = 0; step < slots_.size(); ++step) {
      slots_[step].data = scratch_tile(step);
      if (const Formula::Step& given = args.formula->steps()[step]; given.op == Formula::Op::kConstant) {
        hn::Store(splat(static_cast<T>(given.number)), Tag<T>(), scratch_tile(step));
        slots_[step].row_stride = 0;
      }
    }
    for (Sum& sum : sums_)
      std::fill_n((sum.partial = hwy::AllocateAligned<T>(sum_length_)).get(), sum_length_, 0);
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (args.inputs[i].strides[0] == 1 && args.inputs[i].strides[1] != 0) streams_.push_back(&inputs_[i]);
    }
    for (const Scratch<T>& output : outputs_) streams_.push_back(&output);
    program_ = program_for(*args.formula, steps_of(args.outputs), steps_of(args.sums),
                           static_cast<int>(streams_.size()));
  }

  void run(Range rows) {
    const int64_t end = rows.begin + rows.size;
    for (int64_t row = rows.begin; row < end;) {
      const int64_t plane_end = std::min(end, (row / job_.sizes[1] + 1) * job_.sizes[1]);
      go_to(row);
      for (; row + kTileRows<T> <= plane_end; row += kTileRows<T>) run_band<kTileRows<T>>(row);
      for (; row + 4 <= plane_end; row += 4) run_band<4>(row);
      for (; row < plane_end; ++row) run_band<1>(row);
      for (Sum& sum : sums_) flush_columns(sum);
    }
  }

 private:
  static constexpr int64_t kTileLength = kTileRows<T> * kLanes<T>;

  struct Sum {
    Scratch<double> total;
    // `partial` is indexed by column if rows are summed. Otherwise it is a tile, reduced at the band's end.
    AlignedArray<T> partial;
    int bands = 0;

    bool is_by_column() const { return total.column_stride != 0 && total.row_stride == 0; }
  };

  static std::vector<int> steps_of(const auto& operands) {
    std::vector<int> steps;
    steps.reserve(operands.size());
    for (const auto& operand : operands) steps.push_back(operand.step);
    return steps;
  }

  T* scratch_tile(std::size_t step) const { return tiles_.get() + (step * kTileLength); }

  void go_to(int64_t row) {
    const auto slot_of = [&]<typename U>(U* data, const Dimensions& strides) {
      for (int64_t d = 1, rest = row; d < std::ssize(strides); rest /= job_.sizes[d++])
        data += rest % job_.sizes[d] * strides[d];
      return Scratch<U>{data, strides[1], strides[0]};
    };
    for (std::size_t i = 0; i < inputs_.size(); ++i)
      inputs_[i] = slot_of(const_cast<T*>(job_.inputs[i].data), job_.inputs[i].strides);
    for (std::size_t i = 0; i < outputs_.size(); ++i)
      outputs_[i] = slot_of(job_.outputs[i].data, job_.outputs[i].strides);
    for (std::size_t i = 0; i < sums_.size(); ++i)
      sums_[i].total = slot_of(job_.sums[i].data, job_.sums[i].strides);
  }

  // Inputs are read in place, except those whose vectors have to be gathered or padded.
  HWY_INLINE void bind_input(std::size_t number, int rows, int64_t column, int64_t count) {
    const Scratch<T>& input = inputs_[number];
    const int step = job_.inputs[number].step;
    if (input.column_stride == 1 && count == kLanes<T>) {
      slots_[step] = input;
      return;
    }
    slots_[step] = {scratch_tile(step), input.row_stride == 0 ? 0 : kLanes<T>};
    for (int row = 0; row < (input.row_stride == 0 ? 1 : rows); ++row) {
      const T* const from = input.at(column) + (row * input.row_stride);
      T* const to = scratch_tile(step) + (row * kLanes<T>);
      if (input.column_stride <= 1) {
        hn::Store(input.column_stride == 0 ? splat(*from) : load_some(from, count), Tag<T>(), to);
      } else {
        for (int64_t i = 0; i < kLanes<T>; ++i) to[i] = i < count ? from[i * input.column_stride] : 0;
      }
    }
  }

  template <int kRows>
  HWY_NOINLINE void run_band(int64_t row) {
    for (int64_t column = 0; column < width_; column += kLanes<T>) {
      const int64_t count = std::min(kLanes<T>, width_ - column);
      for (std::size_t i = 0; i < inputs_.size(); ++i) {
        const int64_t stride = inputs_[i].column_stride;
        if (column == 0 || stride > 1 || (stride == 1 && count < kLanes<T>))
          bind_input(i, kRows, column, count);
      }
      run_tile<kRows>({job_.first + (row * width_) + column, column, count});
    }

    for (Scratch<T>& input : inputs_) input.data += kRows * input.row_stride;
    for (Scratch<T>& output : outputs_) output.data += kRows * output.row_stride;
    for (Sum& sum : sums_) {
      for (int i = 0; i < kRows && sum.total.column_stride == 0; ++i) {
        T* const lanes = sum.partial.get() + (i * kLanes<T>);
        sum.total.data[i * sum.total.row_stride] += hn::ReduceSum(Tag<T>(), hn::Load(Tag<T>(), lanes));
        hn::Store(splat<T>(0), Tag<T>(), lanes);
      }
      sum.total.data += kRows * sum.total.row_stride;
      if (++sum.bands == kBandsPerSum) flush_columns(sum);
    }
  }

  struct Place {
    int64_t element;
    int64_t column;
    int64_t count;  // number of columns
  };

  template <int kRows>
  HWY_INLINE void run_tile(const Place& place) {
    using Kind = Instruction::Kind;
    Tile<T, kRows> tile{};
    for (const Instruction& instruction : program_) {
      const int target = instruction.target;
      switch (instruction.kind) {
        case Kind::kLoad:
          map<T>(tile, slots_[target], slots_[target], place.column,
                 [](auto, auto b, auto...) LOCKSTEP_INLINE_LAMBDA { return b; });
          break;
        case Kind::kCompute: compute(tile, instruction, place); break;
        case Kind::kStore: store(tile, slots_[target].data, kLanes<T>, kLanes<T>); break;
        case Kind::kOutput:
          store(tile, outputs_[target].at(place.column), outputs_[target].row_stride, place.count);
          break;
        case Kind::kSum: add_to(sums_[target], tile, place); break;
        case Kind::kPrefetch: prefetch<kRows>(*streams_[target], place.column);
      }
    }
  }

  // Prefetches a tile's share of the next band into the L2 cache. Memory is twice as fast in address order as
  // in tile order.
  template <int kRows>
  HWY_INLINE void prefetch(const Scratch<T>& stream, int64_t column) const {
    const T* const band = stream.data + (kRows * stream.row_stride);
    if (stream.row_stride != width_) {
      for (int row = 0; row < kRows; ++row)
        __builtin_prefetch(band + (row * stream.row_stride) + column, 0, 2);
      return;
    }
    constexpr int64_t kLine = 64 / sizeof(T);
    LOCKSTEP_UNROLL for (int64_t i = 0; i < kRows * kLanes<T>; i += kLine) {
      __builtin_prefetch(band + (kLinesAhead * kLine) + (kRows * column) + i, 0, 2);
    }
  }

  template <std::size_t kRows>
  static HWY_INLINE void store(const std::array<Vector<T>, kRows>& tile, T* to, int64_t stride,
                               int64_t count) {
    if (count == kLanes<T>) {
      LOCKSTEP_UNROLL for (std::size_t row = 0; row < kRows; ++row, to += stride) {
        hn::StoreU(tile[row], Tag<T>(), to);
      }
    } else {
      LOCKSTEP_UNROLL for (std::size_t row = 0; row < kRows; ++row, to += stride) {
        hn::StoreN(tile[row], Tag<T>(), to, count);
      }
    }
  }

  template <std::size_t kRows>
  static HWY_INLINE void add_to(Sum& sum, const std::array<Vector<T>, kRows>& tile, const Place& place) {
    constexpr Tag<T> kTag;
    T* const partial = sum.partial.get();
    if (sum.is_by_column()) {
      std::array<Vector<T>, 4> chains{hn::Load(kTag, partial + place.column), splat<T>(0), splat<T>(0),
                                      splat<T>(0)};
      LOCKSTEP_UNROLL for (std::size_t row = 0; row < kRows; ++row) {
        chains[row % 4] = hn::Add(chains[row % 4], tile[row]);
      }
      hn::Store(hn::Add(hn::Add(chains[0], chains[1]), hn::Add(chains[2], chains[3])), kTag,
                partial + place.column);
    } else if (sum.total.column_stride == 0) {
      const auto inside = hn::FirstN(kTag, place.count);
      LOCKSTEP_UNROLL for (std::size_t row = 0; row < kRows; ++row) {
        const auto before = hn::Load(kTag, partial + (row * kLanes<T>));
        hn::Store(hn::MaskedAddOr(before, inside, before, tile[row]), kTag, partial + (row * kLanes<T>));
      }
    } else {  // Only the planes are summed.
      store(tile, partial, kLanes<T>, kLanes<T>);
      for (std::size_t row = 0; row < kRows; ++row) {
        double* const total = sum.total.at(place.column) + (row * sum.total.row_stride);
        for (int64_t i = 0; i < place.count; ++i) total[i] += partial[i + (row * kLanes<T>)];
      }
    }
  }

  void flush_columns(Sum& sum) const {
    sum.bands = 0;
    if (!sum.is_by_column()) return;
    T* const partial = sum.partial.get();
    for (int64_t i = 0; i < width_; ++i) sum.total.data[i] += partial[i];
    std::fill_n(partial, sum_length_, 0);
  }

  template <std::size_t kRows>
  HWY_INLINE void compute(std::array<Vector<T>, kRows>& tile, const Instruction& instruction,
                          const Place& place) const {
    using Op = Formula::Op;
    using V = Vector<T>;
    const auto& [op, operands, number] = instruction.step;
    const Scratch<T>& second = slots_[std::max(operands[1], 0)];
    const Scratch<T>& third = operands[2] >= 0 ? slots_[operands[2]] : second;
    const auto apply = [&](const auto& function)
                           LOCKSTEP_INLINE_LAMBDA { map<T>(tile, second, third, place.column, function); };
    switch (op) {
      case Op::kInput:
      case Op::kConstant: return;
      case Op::kNoise:
        LOCKSTEP_UNROLL for (std::size_t row = 0; row < kRows; ++row) {
          tile[row] = dropout_factors<T>(job_.key * ((2 * instruction.target) + 1),
                                         place.element + (row * width_), number);
        }
        return;
      case Op::kAdd: return apply([](V a, V b, V) LOCKSTEP_INLINE_LAMBDA { return hn::Add(a, b); });
      case Op::kSubtract: return apply([](V a, V b, V) LOCKSTEP_INLINE_LAMBDA { return hn::Sub(a, b); });
      case Op::kMultiply: return apply([](V a, V b, V) LOCKSTEP_INLINE_LAMBDA { return hn::Mul(a, b); });
      case Op::kDivide: return apply([](V a, V b, V) LOCKSTEP_INLINE_LAMBDA { return hn::Div(a, b); });
      case Op::kMultiplyAdd:
        return apply([](V a, V b, V c) LOCKSTEP_INLINE_LAMBDA { return hn::MulAdd(a, b, c); });
      // On x86, Min and Max return their second operand if either is NaN, so NaN propagates as in LibTorch.
      case Op::kClamp:
        return apply([](V a, V b, V c) LOCKSTEP_INLINE_LAMBDA { return hn::Min(c, hn::Max(b, a)); });
      case Op::kClampBackward:
        return apply([highest = splat(static_cast<T>(number))](V a, V b, V c) LOCKSTEP_INLINE_LAMBDA {
          return hn::IfThenZeroElse(hn::Or(hn::Le(a, c), hn::Ge(a, highest)), b);
        });
      case Op::kSqrt: LOCKSTEP_UNROLL for (V& a : tile) a = hn::Sqrt(a); return;
      case Op::kSigmoid: return map_in_stages<exp_of_distance<T>, sigmoid<T>>(tile);
      case Op::kSilu: return map_in_stages<exp_of_distance<T>, silu<T>>(tile);
      case Op::kSiluSlope: return map_in_stages<exp_of_distance<T>, silu_slope<T>>(tile);
      case Op::kGelu: return map_in_stages<normal_density<T>, gelu<T>>(tile);
      case Op::kGeluSlope: return map_in_stages<normal_density<T>, gelu_slope<T>>(tile);
    }
  }

  const Args<T>& job_;
  int64_t width_;
  int64_t sum_length_;
  std::vector<Scratch<T>> slots_;  // indexed by step
  AlignedArray<T> tiles_;
  std::vector<Scratch<T>> inputs_;
  std::vector<Scratch<T>> outputs_;
  std::vector<Sum> sums_;
  std::vector<const Scratch<T>*> streams_;
  std::vector<Instruction> program_;
};

template <typename T>
void run_rows(const Args<T>& args, Range rows) {
  Sweep<T>(args).run(rows);
}

}  // namespace
}  // namespace lockstep::sweep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::sweep {

template <typename T>
void run(const Args<T>& args, Range rows) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(run_rows<T>)(args, rows);
}

template void run(const Args<float>&, Range);
template void run(const Args<double>&, Range);

}  // namespace lockstep::sweep
#endif
