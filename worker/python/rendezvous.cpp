#include "worker/python/rendezvous.h"

#include <algorithm>

#include "collectives/exchange.h"

namespace lockstep {
namespace {

struct Frame {
  Arrival::Kind kind;
  std::uint64_t call_length;
  std::uint64_t length;
  std::array<char, 360> text;

  bool overflows() const { return length > text.size(); }
};

}  // namespace

std::vector<Arrival> gather_arrivals(Communicator& control, const Arrival& local) {
  if (control.size() == 1) return {local};
  const std::string text = local.call + local.payload;
  Frame sent{local.kind, local.call.size(), text.size(), {}};
  text.copy(sent.text.data(), sent.text.size());
  const std::vector<Frame> frames = gather_values(control, sent);
  const bool overflows = std::ranges::any_of(frames, &Frame::overflows);
  const std::vector<std::string> texts = overflows ? gather_texts(control, text) : std::vector<std::string>();

  std::vector<Arrival> arrivals;
  for (const Frame& frame : frames) {
    const std::string_view whole =
        overflows ? texts[arrivals.size()] : std::string_view(frame.text.data(), frame.length);
    arrivals.push_back({frame.kind, std::string(whole.substr(0, frame.call_length)),
                        std::string(whole.substr(frame.call_length))});
  }
  return arrivals;
}

}  // namespace lockstep
