#pragma once

#include_next "proto/help.h"
#include "worker/trainer/trainer.h"

namespace lockstep {

inline std::string help_text(bool all) { return help_text(all, built_ins().choices()); }
inline std::string reference_markdown() { return reference_markdown(built_ins().choices()); }

}  // namespace lockstep
