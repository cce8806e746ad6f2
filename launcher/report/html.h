#pragma once

#include <array>
#include <string>
#include <vector>

// These functions take plain text, escape it and return markup. Only the body of page() is markup already.
namespace lockstep::html {

std::string escaped(std::string_view text);

using Row = std::vector<std::string>;
std::string table(const Row& heading, const std::vector<Row>& rows);

// Returns the colour of the series or part with this index.
std::string_view colour(std::size_t index);
std::string legend(const std::vector<std::string>& names);

// Returns one bar that is divided in proportion to `parts`.
std::string stacked_bar(std::string_view label, const std::vector<std::string>& names,
                        const std::vector<double>& parts);

std::string page(std::string_view title, std::string_view body);

}  // namespace lockstep::html
