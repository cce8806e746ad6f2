#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/network.h"
#include "collectives/communicator.h"

// These functions are small, blocking exchanges over a host communicator.
namespace lockstep {

// Returns every rank's text, indexed by rank.
std::vector<std::string> gather_texts(Communicator& host, std::string_view local);

// Returns every rank's value, indexed by rank. T must be trivially copyable, and hold no pointers.
template <typename T>
std::vector<T> gather_values(Communicator& host, T local) {
  std::vector<T> all(host.size());
  all[host.rank()] = local;
  host.all_gather({all.data(), all.size() * sizeof(T), DataType::kByte});
  host.wait();
  return all;
}

// Returns rank 0's text on every rank.
std::string broadcast_text(Communicator& host, std::string text);

void sum_over_ranks(Communicator& host, std::span<double> values);
bool any_rank(Communicator& host, bool local);

struct Dissent {
  int rank;
  std::string host;
  std::string text;
  int usual_rank;  // This is the first rank that has the most common text.
  std::string usual_text;
};

// Returns the first rank whose text is not the most common one, or nothing when all ranks agree.
std::optional<Dissent> odd_one_out(Communicator& host, std::string_view local);

// All ranks throw an AgreedError together, so that one can report it and all can exit in order.
class AgreedError : public Error {
 public:
  using Error::Error;
};

// Runs `action`, which issues no collective, on every rank. If it throws on any, all throw the first such
// rank's error, which names the rank unless all had the same.
void together(Communicator& host, const std::function<void()>& action);

// Runs `action` on rank 0 alone. If it throws, all ranks throw its error.
void on_first_rank(Communicator& host, const std::function<void()>& action);

}  // namespace lockstep
