#include "launcher/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "launcher/report/html.h"

namespace lockstep {
namespace {

constexpr double kWidth = 360;
constexpr double kHeight = 220;
constexpr double kLeft = 50;
constexpr double kRight = kWidth - 18;
constexpr double kTop = 8;
constexpr double kBottom = kHeight - 34;
constexpr std::size_t kMostPoints = 400;  // A curve with more points is averaged down.
constexpr std::size_t kMostDots = 20;
constexpr double kLogarithmicFrom = 300;  // The y axis is logarithmic above this ratio of maximum to minimum.

using Point = std::pair<double, double>;

// Maps values to pixels, with ticks at round numbers.
class Axis {
 public:
  Axis(double low, double high, double least_tick, double from, double to) : from_(from), to_(to) {
    const double span = std::max(high - low, 1e-3 * std::max(std::abs(high), 1e-9));
    const double power = std::pow(10, std::floor(std::log10(span / 4)));
    tick_ = 10 * power;
    for (const double factor : {5, 2, 1}) tick_ = span / (factor * power) <= 6 ? factor * power : tick_;
    tick_ = std::max(tick_, least_tick);
    first_ = std::floor(low / tick_);
    count_ = std::max(1, static_cast<int>(std::ceil(high / tick_) - first_));
  }

  double operator()(double value) const { return std::lerp(from_, to_, ((value / tick_) - first_) / count_); }
  auto ticks() const {
    return std::views::iota(0, count_ + 1) |
           std::views::transform([this](int i) { return (first_ + i) * tick_; });
  }

 private:
  double from_;
  double to_;
  double tick_;
  double first_;
  int count_;
};

std::vector<Point> thinned(const Curve& curve) {
  const std::size_t each = (curve.size() / kMostPoints) + 1;
  std::vector<Point> points;
  for (std::size_t seen = 0; const auto& [step, value] : curve) {
    const auto count = static_cast<double>((seen++ % each) + 1);
    Point& mean = count == 1 ? points.emplace_back() : points.back();
    mean = {std::lerp(mean.first, static_cast<double>(step), 1 / count),
            std::lerp(mean.second, value, 1 / count)};
  }
  return points;
}

std::string draw(const std::vector<Point>& points, const Axis& x, const Axis& y, std::string_view colour) {
  std::string line;
  std::string dots;
  for (const auto& [step, value] : points) {
    line += fmt::format("{:.1f},{:.1f} ", x(step), y(value));
    if (points.size() <= kMostDots)
      dots += fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='2.2' fill='{}'/>", x(step), y(value), colour);
  }
  return fmt::format("<polyline fill='none' stroke-width='1.4' stroke='{}' points='{}'/>{}\n", colour, line,
                     dots);
}

}  // namespace

std::string line_chart(std::string_view title, const std::vector<Curve>& curves,
                       const std::vector<std::int64_t>& restarts) {
  std::vector<std::vector<Point>> lines(curves.size());
  std::ranges::transform(curves, lines.begin(), thinned);
  auto all = std::views::join(lines);
  if (all.begin() == all.end()) return "";
  const double last_step = std::ranges::max(std::views::keys(all));
  auto [low, high] = std::ranges::minmax(std::views::values(all));
  const bool logarithmic = low > 0 && high / low > kLogarithmicFrom;
  if (logarithmic) {
    for (double& value : std::views::values(all)) value = std::log10(value);
    low = std::log10(low);
    high = std::log10(high);
  }
  const Axis x(0, last_step, 1, kLeft, kRight);
  const Axis y(low, high, logarithmic ? 1 : 0, kBottom, kTop);

  std::string svg =
      fmt::format("<text x='{}' y='{}' text-anchor='middle'>step</text>", (kLeft + kRight) / 2, kHeight - 4);
  for (const double tick : y.ticks()) {
    svg += fmt::format(
        "<path class='grid' d='M{0} {1:.1f}H{2}'/><text x='{3}' y='{4:.1f}' text-anchor='end'>{5:.6g}</text>",
        kLeft, y(tick), kRight, kLeft - 5, y(tick) + 4, logarithmic ? std::pow(10, tick) : tick);
  }
  for (const double tick : x.ticks())
    svg += fmt::format("<text x='{:.1f}' y='{}' text-anchor='middle'>{:.0f}</text>", x(tick), kBottom + 15,
                       tick);
  for (const std::int64_t step : restarts)
    svg +=
        fmt::format("<path class='restart' d='M{:.1f} {}V{}'/>", x(static_cast<double>(step)), kTop, kBottom);
  for (std::size_t i = 0; i < lines.size(); ++i) svg += draw(lines[i], x, y, html::colour(i));
  return fmt::format(
      "<figure><figcaption>{0}</figcaption><svg role='img' aria-label='{0}' viewBox='0 0 {1} "
      "{2}'>{3}</svg></figure>\n",
      html::escaped(title), kWidth, kHeight, svg);
}

}  // namespace lockstep
