#include <ATen/Parallel.h>

#include <algorithm>

#include "loader/sample_order.h"
#include "worker/kernels/convolution_node.h"
#include "worker/kernels/products.h"
#include "worker/kernels/stencil.h"

// A depthwise convolution and both its gradients work on runs of pixels that have the same taps. Taps that
// fall on the padding, or between strided pixels, are left out of the runs, so the loops have no branches.
namespace lockstep {
namespace {

// Kernels larger than 3x3 take this many channels at a time, so that their pixels stay in the L1 cache.
constexpr std::int64_t kChannelsAtATime = 64;
constexpr std::int64_t kMostTapsForAllChannels = 9;
constexpr std::int64_t kLeastDepthwiseChannels = 16;  // This many channels fill a vector.

// A Stretch is a set of evenly spaced targets along one axis, with the same taps relative to their sources.
struct Stretch {
  std::int64_t first;
  std::int64_t count;
  std::vector<stencil::Tap> taps;  // offsets in pixels and in weights
};

// Target number t has the source t / target_step x source_step.
struct Axis {
  std::int64_t target_step;
  std::int64_t source_step;
  std::vector<Stretch> stretches;

  std::int64_t source_of(std::int64_t target) const { return target / target_step * source_step; }
};

// Returns the taps that reach `target` from a pixel inside the image, as offsets from `origin`.
std::vector<stencil::Tap> taps_of(const Convolution& c, int axis, bool backward, std::int64_t target,
                                  std::int64_t origin) {
  const std::int64_t stride = c.stride[axis];
  const std::int64_t sources = backward ? c.output_size(axis) : c.input.size(2 + axis);
  std::vector<stencil::Tap> taps;
  for (std::int32_t tap = 0; tap < c.weight.size(2 + axis); ++tap) {
    const std::int64_t shift = (tap * c.dilation[axis]) - c.padding[axis];
    const std::int64_t source = backward ? (target - shift) / stride : (target * stride) + shift;
    if (source >= 0 && source < sources && (!backward || (target - shift) % stride == 0))
      taps.push_back({static_cast<std::int32_t>(source - origin), tap});
  }
  return taps;
}

// Maps inputs to outputs along one axis, or outputs to inputs with `backward`.
Axis axis_of(const Convolution& c, int axis, bool backward) {
  const std::int64_t stride = c.stride[axis];
  const std::int64_t targets = backward ? c.input.size(2 + axis) : c.output_size(axis);
  Axis result{backward ? stride : 1, backward ? 1 : stride};
  for (std::int64_t phase = 0; phase < result.target_step; ++phase) {
    for (std::int64_t target = phase; target < targets; target += result.target_step) {
      const std::vector<stencil::Tap> taps = taps_of(c, axis, backward, target, result.source_of(target));
      if (target == phase || taps != result.stretches.back().taps)
        result.stretches.push_back({target, 0, taps});
      ++result.stretches.back().count;
    }
  }
  return result;
}

// A Plan holds the runs of one image, grouped by the target's row.
class Plan {
 public:
  Plan(const Convolution& c, bool backward) {
    const std::int64_t channels = c.input.size(1);
    const std::int64_t source_width = backward ? c.output_size(1) : c.input.size(3);
    const std::int64_t target_width = backward ? c.input.size(3) : c.output_size(1);
    const Axis down = axis_of(c, 0, backward);
    const Axis across = axis_of(c, 1, backward);
    taps_.reserve(down.stretches.size() * across.stretches.size());
    rows_.resize(backward ? c.input.size(2) : c.output_size(0));
    for (const Stretch& rows : down.stretches) {
      for (const Stretch& columns : across.stretches) {
        std::vector<stencil::Tap>& taps = taps_.emplace_back();
        for (const stencil::Tap y : rows.taps) {
          for (const stencil::Tap x : columns.taps)
            taps.push_back(
                {static_cast<std::int32_t>(((y.source * source_width) + x.source) * channels),
                 static_cast<std::int32_t>(((y.weight * c.weight.size(3)) + x.weight) * channels)});
        }
        for (std::int64_t i = 0, y = rows.first; i < rows.count; ++i, y += down.target_step)
          rows_[y].push_back(
              {((y * target_width) + columns.first) * channels,
               ((down.source_of(y) * source_width) + across.source_of(columns.first)) * channels,
               columns.count, across.target_step * channels, across.source_step * channels, taps});
      }
    }
    channels_ = channels;
    at_a_time_ = c.weight.size(2) * c.weight.size(3) > kMostTapsForAllChannels ? kChannelsAtATime : channels;
  }

  // Calls `visit(image, runs, channels)` for the rows from `begin` to `end`, numbered across all images.
  void for_each_row(std::int64_t begin, std::int64_t end, const auto& visit) const {
    const std::int64_t height = std::ssize(rows_);
    for (std::int64_t image = begin / height; image * height < end; ++image) {
      for (std::int64_t channel = 0; channel < channels_; channel += at_a_time_) {
        for (std::int64_t y = std::max(begin, image * height); y < std::min(end, (image + 1) * height); ++y)
          visit(image, rows_[y % height], Range{channel, std::min(at_a_time_, channels_ - channel)});
      }
    }
  }

 private:
  std::vector<std::vector<stencil::Tap>> taps_;
  std::vector<std::vector<stencil::Run>> rows_;
  std::int64_t channels_;
  std::int64_t at_a_time_;
};

template <typename T>
T* channel_in(const at::Tensor& images, std::int64_t image, std::int64_t channel) {
  return static_cast<T*>(images.data_ptr()) + (images.numel() / images.size(0) * image) + channel;
}

void apply_stencil(const Convolution& c, bool backward, const at::Tensor& source, const at::Tensor& target) {
  const Plan plan(c, backward);
  const at::Tensor weights = c.weight.flatten(1).t().contiguous();
  with_element_type(source, [&]<typename T>(T) {
    at::parallel_for(0, target.size(0) * target.size(2), 1, [&](std::int64_t begin, std::int64_t end) {
      plan.for_each_row(
          begin, end, [&](std::int64_t image, std::span<const stencil::Run> runs, Range channels) {
            stencil::apply<T>(runs, channels.size, channel_in<T>(source, image, channels.begin),
                              channel_in<T>(weights, 0, channels.begin),
                              c.bias.defined() ? channel_in<T>(c.bias, 0, channels.begin) : nullptr,
                              channel_in<T>(target, image, channels.begin));
          });
    });
  });
}

void correlate_stencil(const Convolution& c, const at::Tensor& of_output,
                       const ConvolutionGradients& gradients) {
  const Plan plan(c, /*backward=*/false);
  const std::int64_t taps = c.weight.size(2) * c.weight.size(3);
  const std::int64_t rows = of_output.size(0) * of_output.size(2);
  // Each part sums a few thousand pixels at most, which bounds the rounding errors. The last tap is the bias.
  const std::int64_t parts =
      std::min(rows, std::max<std::int64_t>(at::get_num_threads(), rows * of_output.size(3) / 4096));
  const at::Tensor sums = of_output.new_zeros({parts, taps + 1, c.input.size(1)});
  with_element_type(sums, [&]<typename T>(T) {
    at::parallel_for(0, parts, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t part = begin; part < end; ++part) {
        plan.for_each_row(rows * part / parts, rows * (part + 1) / parts,
                          [&](std::int64_t image, std::span<const stencil::Run> runs, Range channels) {
                            T* const part_sums = channel_in<T>(sums, part, channels.begin);
                            stencil::correlate<T>(
                                runs, channels.size, channel_in<T>(c.input, image, channels.begin),
                                channel_in<T>(of_output, image, channels.begin), part_sums,
                                gradients.bias.defined() ? part_sums + (taps * c.input.size(1)) : nullptr);
                          });
      }
    });
  });
  const at::Tensor total = sums.sum(0);
  gradients.weight.copy_(total.narrow(0, 0, taps).t().view(c.weight.sizes()));
  if (gradients.bias.defined()) gradients.bias.copy_(total[taps]);
}

constexpr ConvolutionMethod kByStencil{
    .forward = [](const Convolution& c,
                  const at::Tensor& output) { apply_stencil(c, false, c.input, output); },
    .backward =
        [](const Convolution& c, const at::Tensor& of_output, const ConvolutionGradients& gradients) {
          if (gradients.weight.defined()) correlate_stencil(c, of_output, gradients);
          if (gradients.input.defined()) apply_stencil(c, true, of_output, gradients.input);
        },
};

}  // namespace

bool suits_depthwise(const Convolution& convolution) {
  return convolution.input.size(1) >= kLeastDepthwiseChannels;
}

at::Tensor convolve_depthwise(const Convolution& convolution) {
  return convolve_by(kByStencil, convolution, output_shape_of(convolution));
}

}  // namespace lockstep
