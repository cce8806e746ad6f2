#pragma once

#include <memory>

#include "collectives/communicator.h"

namespace lockstep::testing {

// The job's host communicator, and the rank count that the test was told to expect.
Communicator& host();

// What the contract needs of a back end. Each program links one definition.
class BackEnd {
 public:
  explicit BackEnd(Seconds timeout = Seconds(30));
  ~BackEnd();

  Communicator& peers() { return own_ ? *own_ : host(); }
  Stream stream() const { return stream_; }
  // In the order of the stream. `from` must outlive the copy, which finish() waits for.
  void copy(void* to, const void* from, std::size_t bytes) const;
  void finish();

 private:
  std::unique_ptr<Communicator> own_;
  Stream stream_ = nullptr;
};

}  // namespace lockstep::testing
