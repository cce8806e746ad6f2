#pragma once

#include "proto/layers.h"
#include "proto/manifest.pb.h"

// Everything that exists only so that the runs of earlier releases still open lies here. docs/formats.md says
// what each release stored.
namespace lockstep {

// Fills in what an earlier release did not store. open_manifest() does this for every manifest.
void migrate(Manifest& manifest);

// Gives a run that resumes the behaviour that it began with, where a later release has changed that.
void migrate(const Manifest& stored, Configuration& configuration);

// Reads how far a continuous evaluation has come, in any release's form. A damaged file is at step 0.
RunState read_evaluation_progress(std::string_view text);

}  // namespace lockstep
