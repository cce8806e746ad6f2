#pragma once

#include "loader/formats/formats.h"
#include "worker/graph/graph.h"

namespace lockstep {

struct FakeRequest {
  Split split;
  TargetUse use;
  std::int64_t count;
  ImageShape shape;
  std::int64_t classes;    // This is 0 unless the user has given a number of classes.
  const Signature* model;  // The noise must fit the inputs of this imported model, unless it is null.
};

// Returns images of noise with `usual_classes`, unless the request or its model says otherwise.
StoredData fake_samples(const FakeRequest& request, std::int64_t usual_classes);
// Returns clips of noise. If `frames` is 0, they have a few frames.
StoredData fake_clips(const FakeRequest& request, std::int64_t frames);

}  // namespace lockstep
