#include "collectives/exchange.h"

#include <algorithm>
#include <map>

namespace lockstep {
namespace {

// Runs `action`. Returns nothing on success, and otherwise the exit code as one byte followed by the message.
std::string outcome_of(const std::function<void()>& action) {
  try {
    action();
    return {};
  } catch (const std::exception& error) {
    return static_cast<char>(exit_code_of(error)) + report_of(error);
  }
}

}  // namespace

std::vector<std::string> gather_texts(Communicator& host, std::string_view local) {
  const std::vector<std::size_t> lengths = gather_values(host, local.size());
  const std::size_t stride = std::ranges::max(lengths);
  std::string all(stride * host.size(), '\0');
  all.replace(stride * host.rank(), local.size(), local);
  host.all_gather({all.data(), all.size(), DataType::kByte});
  host.wait();

  std::vector<std::string> texts(host.size());
  for (std::size_t rank = 0; rank < texts.size(); ++rank)
    texts[rank] = all.substr(stride * rank, lengths[rank]);
  return texts;
}

std::string broadcast_text(Communicator& host, std::string text) {
  std::int64_t length = std::ssize(text);
  host.broadcast({&length, 1, DataType::kInt64}, 0);
  host.wait();
  text.resize(length);
  host.broadcast({text.data(), text.size(), DataType::kByte}, 0);
  host.wait();
  return text;
}

void sum_over_ranks(Communicator& host, std::span<double> values) {
  host.all_reduce({values.data(), values.size(), DataType::kFloat64});
  host.wait();
}

bool any_rank(Communicator& host, bool local) {
  double count = local ? 1 : 0;
  sum_over_ranks(host, {&count, 1});
  return count > 0;
}

std::optional<Dissent> odd_one_out(Communicator& host, std::string_view local) {
  const auto texts = gather_texts(host, local);
  std::map<std::string_view, int> votes;
  for (const std::string& text : texts) ++votes[text];
  if (votes.size() == 1) return std::nullopt;
  const auto usual =
      std::ranges::max_element(texts, {}, [&](const std::string& text) { return votes[text]; });
  const auto odd = std::ranges::find_if(texts, [&](const std::string& text) { return text != *usual; });
  const auto rank = static_cast<int>(odd - texts.begin());
  return Dissent{rank, gather_texts(host, host_name())[rank], *odd, static_cast<int>(usual - texts.begin()),
                 *usual};
}

void together(Communicator& host, const std::function<void()>& action) {
  const auto outcomes = gather_texts(host, outcome_of(action));
  const auto first = std::ranges::find_if_not(outcomes, &std::string::empty);
  if (first == outcomes.end()) return;
  std::string message = first->substr(1);
  if (std::ranges::count(outcomes, *first) < host.size()) {
    const auto rank = first - outcomes.begin();
    message = fmt::format("rank {} on {}: {}", rank, gather_texts(host, host_name())[rank], message);
  }
  throw AgreedError(static_cast<ExitCode>(first->front()), message);
}

void on_first_rank(Communicator& host, const std::function<void()>& action) {
  const std::string outcome = broadcast_text(host, host.rank() == 0 ? outcome_of(action) : "");
  if (!outcome.empty()) throw AgreedError(static_cast<ExitCode>(outcome.front()), outcome.substr(1));
}

}  // namespace lockstep
