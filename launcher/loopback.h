#pragma once

#include <string>
#include <string_view>

#include "launcher/process.h"

// mpirun listens for other hosts' daemons on every interface, even if there are no other hosts, and no
// setting changes that. So on one host it runs with a library that has it listen on loopback.
namespace lockstep {

// Returns the bytes of the library that is built from loopback_preload.cpp.
std::string_view loopback_library();

// Returns the mpirun command with `library` preloaded into mpirun, but not into the ranks.
Command with_preloaded(Command mpirun, const std::string& library);

}  // namespace lockstep
