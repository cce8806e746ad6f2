#include "loader/image/pixel_column.h"

#include <algorithm>
#include <cmath>

#include "loader/image/decode.h"

namespace lockstep {
namespace {

constexpr int kLeastShrunkSide = 8;  // A smaller target is more likely a few boxes or points.

// A tap holds the two stored pixels around an output pixel's centre, along one axis.
struct Tap {
  bool inside;
  std::int64_t low;
  std::int64_t high;
  double share;  // This is the weight of `high`.
};

struct Axis {
  int stored;  // This is the stored image's extent.
  Interval window;
  int shown;
  int shift;
  bool mirror;

  // Returns the taps that resample a map of `extent` pixels to `outputs` pixels.
  std::vector<Tap> taps(int extent, int outputs, bool nearest) const {
    // Taps are clamped to the window, as if it were cropped first.
    const double scale = static_cast<double>(extent) / stored;
    const double first = std::floor(window.begin * scale);
    const double last = std::min<double>(extent, std::ceil((window.begin + window.length) * scale)) - 1;
    std::vector<Tap> taps;
    for (int i = 0; i < outputs; ++i) {
      const double in_shown = (((mirror ? outputs - 1 - i : i) + 0.5) * shown / outputs) + shift;
      const double centre = (window.begin + (in_shown * window.length / shown)) * extent / stored;
      const double at = std::clamp(nearest ? std::floor(centre) : centre - 0.5, first, last);
      taps.push_back({in_shown > 0 && in_shown < shown, std::llround(std::floor(at)),
                      std::llround(std::ceil(at)), at - std::floor(at)});
    }
    return taps;
  }
};

Planes planes_in(const Shape& sample, bool channels_last) {
  const std::size_t rows = sample.size() == 2 || channels_last ? 0 : 1;
  const std::int64_t channels = sample.size() == 2 ? 1 : sample[channels_last ? 2 : 0];
  return {checked_shape(sample[rows], sample[rows + 1], static_cast<int>(channels)), channels_last};
}

}  // namespace

std::optional<Planes> planes_of(const Shape& sample) {
  if (sample.size() != 2 && sample.size() != 3) return std::nullopt;
  return planes_in(sample, sample.size() == 3 && sample[2] <= 4 && sample[2] < sample[0]);
}

std::optional<Planes> planes_over(const Shape& target, ImageShape image) {
  const auto usual = planes_of(target);
  if (!usual) return std::nullopt;
  for (const double scale : {1.0, 2.0, 3.0, 4.0, 8.0, 0.5, 0.25, 0.125}) {
    for (const Planes planes : {*usual, planes_in(target, target.size() == 3 && !usual->channels_last)}) {
      const ImageShape map = planes.shape;
      if (map.height == scale * image.height && map.width == scale * image.width &&
          (scale >= 1 || std::min(map.height, map.width) >= kLeastShrunkSide))
        return planes;
    }
  }
  return std::nullopt;
}

Field PixelColumn::field() const {
  Field field = column_.field();
  const std::size_t rows = field.shape.size() == 2 || planes_.channels_last ? 0 : 1;
  field.shape[rows] = height_;
  field.shape[rows + 1] = width_;
  return field;
}

template <typename T>
void PixelColumn::resample(std::int64_t id, const Shot& shot, T* out) const {
  constexpr bool kNearest = std::is_integral_v<T>;
  const ImageShape map = planes_.shape;
  thread_local std::vector<T> stored;
  stored.resize(map.bytes());
  column_.values.read_row(id, stored.data());
  const auto rows = Axis{shot.stored.height, shot.window.rows, shot.shown.height, shot.jitter.dy, false}.taps(
      map.height, height_, kNearest);
  const auto columns =
      Axis{shot.stored.width, shot.window.columns, shot.shown.width, shot.jitter.dx, shot.jitter.mirror}.taps(
          map.width, width_, kNearest);

  const std::int64_t step = planes_.channels_last ? map.channels : 1;
  const auto blend = [](T low, T high, double share) {
    return share == 0 ? low : static_cast<T>(std::lerp(low, high, share));
  };
  for (std::int64_t channel = 0; channel < map.channels; ++channel) {
    const T* from = stored.data() + (planes_.channels_last ? channel : channel * map.height * map.width);
    std::int64_t to = planes_.channels_last ? channel : channel * height_ * width_;
    for (const Tap& y : rows) {
      for (const Tap& x : columns) {
        const T* above = from + (y.low * map.width * step);
        const T* below = from + (y.high * map.width * step);
        const T first = blend(above[x.low * step], above[x.high * step], x.share);
        const T second = blend(below[x.low * step], below[x.high * step], x.share);
        out[to] = shot.jitter.repeats_edge || (y.inside && x.inside) ? blend(first, second, y.share) : T{0};
        to += step;
      }
    }
  }
}

void PixelColumn::read(std::int64_t id, const Shot& shot, std::byte* place) const {
  if (column_.values.type == Element::kFloat64) return resample(id, shot, reinterpret_cast<double*>(place));
  if (is_floating(column_.values.type)) return resample(id, shot, reinterpret_cast<float*>(place));
  resample(id, shot, reinterpret_cast<std::int64_t*>(place));
}

}  // namespace lockstep
