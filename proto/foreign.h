#pragma once

#include <string_view>

namespace lockstep {

// If `name` is a flag or key of the programs that people come from (PyTorch/XLA's scripts, HFTA, the
// TensorFlow Model Garden), or "flag=value" is one of their values, throws bad input that calls it `shown`
// and gives its replacement, or the reason why there is none.
void refuse_foreign(std::string_view name, std::string_view shown);

}  // namespace lockstep
