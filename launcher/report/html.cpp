#include "launcher/report/html.h"

#include <fmt/format.h>

#include <numeric>

#include "base/text.h"

namespace lockstep::html {
namespace {

constexpr std::array kColours{"#2f6fb7", "#e07b1a", "#2e9355", "#cc3d4a", "#8559b8",
                              "#8c6239", "#d166ab", "#70777f", "#a0a01e", "#1aa3b0"};

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1, p, td { overflow-wrap: anywhere; }
h2 { margin: 2rem 0 .6rem; font-size: 1.15rem; border-bottom: 1px solid #8884; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem 1.2rem .2rem 0; text-align: left; border-bottom: 1px solid #8882; }
pre, .table { overflow-x: auto; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)); gap: 1rem; }
figure { margin: 0; }
figcaption { font-weight: 600; }
svg text { font-size: 11px; fill: currentColor; }
.grid { stroke: #8883; }
.restart { stroke: #888; stroke-dasharray: 4 3; }
.legend span { margin-right: 1rem; display: inline-block; }
.legend i { display: inline-block; width: .7em; height: .7em; margin-right: .35em; }
.bar { display: flex; margin: .1rem 0 .6rem; color: #fff; font-size: 12px; line-height: 1.5rem; }
.bar div { min-width: 0; overflow: hidden; text-align: center; }
)";

}  // namespace

std::string escaped(std::string_view text) { return html_text(text); }

std::string table(const Row& heading, const std::vector<Row>& rows) {
  std::string text = "<div class=table><table>";
  const auto add = [&](const Row& row, std::string_view tag) {
    text += "<tr>";
    for (const std::string& cell : row) text += fmt::format("<{0}>{1}</{0}>", tag, escaped(cell));
    text += "</tr>\n";
  };
  add(heading, "th");
  for (const Row& row : rows) add(row, "td");
  return text + "</table></div>\n";
}

std::string_view colour(std::size_t index) { return kColours.at(index % kColours.size()); }

std::string legend(const std::vector<std::string>& names) {
  std::string text = "<p class=legend>";
  for (std::size_t i = 0; i < names.size(); ++i)
    text += fmt::format("<span><i style='background:{}'></i>{}</span>", colour(i), escaped(names[i]));
  return text + "</p>\n";
}

std::string stacked_bar(std::string_view label, const std::vector<std::string>& names,
                        const std::vector<double>& parts) {
  constexpr double kLeastLabelled = 4;  // in percent
  const double total = std::reduce(parts.begin(), parts.end());
  std::string text = escaped(label) + "<div class=bar>";
  for (std::size_t i = 0; i < parts.size() && total > 0; ++i) {
    const double percent = 100 * parts[i] / total;
    text += fmt::format("<div style='width:{:.2f}%;background:{}' title='{}: {:.3g} s'>{}</div>", percent,
                        colour(i), escaped(names[i]), parts[i],
                        percent < kLeastLabelled ? "" : fmt::format("{:.0f}%", percent));
  }
  return text + "</div>\n";
}

std::string page(std::string_view title, std::string_view body) {
  return fmt::format(
      "<!DOCTYPE html>\n<html lang=en><head><meta charset=utf-8>\n"
      "<meta name=viewport content='width=device-width, initial-scale=1'>\n"
      "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
      "<title>{0}</title><style>{1}</style></head>\n<body><h1>{0}</h1>\n{2}</body></html>\n",
      escaped(title), kStyle, body);
}

}  // namespace lockstep::html
