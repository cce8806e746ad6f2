#pragma once

#include <array>
#include <string>
#include <vector>

// Pieces of a page. Each takes plain text and escapes it; only what it returns is markup.
namespace lockstep::html {

std::string escaped(std::string_view text);

using Row = std::vector<std::string>;
std::string table(const Row& heading, const std::vector<Row>& rows);

// The colour that stands for the series or part of this number.
std::string_view colour(std::size_t index);
std::string legend(const std::vector<std::string>& names);

// One bar, cut in proportion to `parts`.
std::string stacked_bar(std::string_view label, const std::vector<std::string>& names,
                        const std::vector<double>& parts);

std::string page(std::string_view title, std::string_view body);

}  // namespace lockstep::html
