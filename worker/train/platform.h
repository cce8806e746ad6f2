#pragma once

#include <map>
#include <string>

#include "job/manifest.h"
#include "worker/tasks/context.h"

// A Platform lists what decides a run's bits, and yet may change when the run resumes.
namespace lockstep {

using Platform = std::map<std::string, std::string>;

// Returns the kind of processor and the library versions, listing all where the ranks differ. Collective.
Platform platform_of_job(const Context& context);

// Warns if the run may not have the bits that it would have had on one platform, undisturbed.
void warn_of_other_bits(const Config& config, const Platform& platform,
                        const std::optional<Manifest>& stored);

}  // namespace lockstep
