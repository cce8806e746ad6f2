#pragma once

#include <string_view>
#include <vector>

namespace lockstep {

// A count for each node, from Slurm's form "8(x2),4". Empty if the text is not of that form.
std::vector<int> counts_by_node(std::string_view text);

}  // namespace lockstep
