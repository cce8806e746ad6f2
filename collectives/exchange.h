#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/network.h"
#include "collectives/communicator.h"

// Small, blocking exchanges over a host communicator.
namespace lockstep {

// Every rank's text, by rank.
std::vector<std::string> gather_texts(Communicator& host, std::string_view local);

// Every rank's value, by rank. Its bytes must be all there is to it.
template <typename T>
std::vector<T> gather_values(Communicator& host, T local) {
  std::vector<T> all(host.size());
  all[host.rank()] = local;
  host.all_gather({all.data(), all.size() * sizeof(T), DataType::kByte});
  host.wait();
  return all;
}

// Rank 0's text.
std::string broadcast_text(Communicator& host, std::string text);

void sum_over_ranks(Communicator& host, std::span<double> values);
bool any_rank(Communicator& host, bool local);

struct Dissent {
  int rank;
  std::string host;
  std::string text;
  int usual_rank;  // the first with the most common text
  std::string usual_text;
};

// The first rank whose text is not the most common one; empty when all agree.
std::optional<Dissent> odd_one_out(Communicator& host, std::string_view local);

// A failure that all ranks throw together, so that one can report it and all can leave in order.
class AgreedError : public Error {
 public:
  using Error::Error;
};

// Runs `action`, which issues no collective, on every rank. If it throws on any, all throw the first such
// rank's error, which names the rank unless all had the same.
void together(Communicator& host, const std::function<void()>& action);

// The same for work that rank 0 does for all.
void on_first_rank(Communicator& host, const std::function<void()>& action);

}  // namespace lockstep
