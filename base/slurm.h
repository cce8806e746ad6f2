#pragma once

#include <string_view>
#include <vector>

namespace lockstep {

// Returns a count for each node from Slurm's form "8(x2),4", or nothing if the text is not of that form.
std::vector<int> counts_by_node(std::string_view text);

}  // namespace lockstep
