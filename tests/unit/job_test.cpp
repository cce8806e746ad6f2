// What ranks tell the launcher and each other, without a job.

#include <gmock/gmock.h>

#include <algorithm>
#include <map>

#include "base/slurm.h"
#include "job/events.h"
#include "worker/rank/survey.h"

namespace lockstep {
namespace {

TEST(EventFilter, TakesOutEventsWhereverTheStreamIsCut) {
  const std::string stream = "one\n" + event_line(LauncherEvent::RANK_LOST) + "two \036 three\n";
  for (std::size_t cut = 0; cut <= stream.size(); ++cut) {
    EventFilter filter;
    const std::string first = filter.pass(stream.substr(0, cut));
    EXPECT_EQ(first + filter.pass(stream.substr(cut)), "one\ntwo \036 three\n") << cut;
    EXPECT_TRUE(filter.saw(LauncherEvent::RANK_LOST));
    EXPECT_FALSE(filter.saw(LauncherEvent::TRAINER_STARTED));
  }
}

TEST(EventFilter, LosesNoOtherText) {
  for (const std::string& text :
       std::vector<std::string>{"rank 1; last collective: #3\n", "\036lockstep {\n", "\036lock", "\036\036\n",
                                "\036lockstep " + std::string(10000, 'x')}) {
    EventFilter filter;
    const std::string passed = filter.pass(text);
    EXPECT_EQ(passed + filter.held(), text);
    EXPECT_LT(filter.held().size(), 10U);
    EXPECT_FALSE(filter.saw(LauncherEvent::RANK_LOST));
  }
}

TEST(Slurm, CountsAreExpandedByNode) {
  EXPECT_THAT(counts_by_node("8(x2),4,1(x1)"), ::testing::ElementsAre(8, 8, 4, 1));
  for (const char* text : {"", "two", "8(x0)", "(x)", "8(x2)(x2)", "1(x2000000000)"})
    EXPECT_THAT(counts_by_node(text), ::testing::IsEmpty()) << text;
}

// All live ranks of a job survey it at once.
struct Stall {
  static constexpr int kRanks = 1024;

  explicit Stall(const std::function<bool(int)>& is_lost) {
    for (int rank = 0; rank < kRanks; ++rank) {
      if (is_lost(rank)) continue;
      int silent_rounds = 0;
      const Survey found = survey_job(rank, kRanks, [&](std::span<const int> ranks) {
        std::vector<std::optional<RankStatus>> answers;
        for (const int asked : ranks) {
          ++requests[asked];
          answers.push_back(is_lost(asked) ? std::nullopt : std::optional(RankStatus()));
        }
        if (std::ranges::any_of(ranks, is_lost)) ++silent_rounds;
        most_at_once = std::max(most_at_once, ranks.size());
        return answers;
      });
      most_silent_rounds = std::max(most_silent_rounds, silent_rounds);
      if (!found.lower) statuses[rank] = found;
    }
  }

  std::map<int, Survey> statuses;
  std::vector<int> requests = std::vector<int>(kRanks);
  std::size_t most_at_once = 0;
  int most_silent_rounds = 0;
};

TEST(Survey, OneRankAsksAllAndNoServerIsFlooded) {
  const Stall stall([](int) { return false; });
  ASSERT_EQ(stall.statuses.size(), 1U);
  EXPECT_EQ(stall.statuses.at(0).others.size(), Stall::kRanks - 1U);
  EXPECT_LE(std::ranges::max(stall.requests), 17);
  EXPECT_LE(stall.most_at_once, 64U);
}

TEST(Survey, TheLowestLiveRankNamesTheFirstLostOneAfterTwoRounds) {
  for (const auto& [first, count] : {std::pair(0, 1), {0, 8}, {0, 512}, {5, 1}, {700, 324}, {1023, 1}}) {
    const Stall stall([=](int rank) { return rank >= first && rank < first + count; });
    ASSERT_EQ(stall.statuses.size(), 1U) << first << " " << count;
    EXPECT_EQ(stall.statuses.begin()->first, first == 0 ? count : 0);
    EXPECT_EQ(stall.statuses.begin()->second.silent, first);
    EXPECT_EQ(stall.most_silent_rounds, 2);
  }
}

}  // namespace
}  // namespace lockstep
