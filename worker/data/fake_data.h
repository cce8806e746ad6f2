#pragma once

#include "loader/formats/formats.h"
#include "worker/graph/graph.h"

namespace lockstep {

struct FakeRequest {
  Split split;
  TargetUse use;
  std::int64_t count;
  ImageShape shape;
  std::int64_t classes;    // as the user gave them; 0 if not
  const Signature* model;  // an imported one, whose inputs the noise must fit; or null
};

// Images of noise with `usual_classes`, unless the request or its model says otherwise.
StoredData fake_samples(const FakeRequest& request, std::int64_t usual_classes);
// `frames` may be 0, for a few.
StoredData fake_clips(const FakeRequest& request, std::int64_t frames);

}  // namespace lockstep
