// What ranks tell the launcher and each other, without a job.

#include <gmock/gmock.h>

#include "proto/launcher_events.h"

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
                                "\036lockstep " + std::string(5000, 'x')}) {
    EventFilter filter;
    const std::string passed = filter.pass(text);
    EXPECT_EQ(passed + filter.held(), text);
    EXPECT_LT(filter.held().size(), 10U);
    EXPECT_FALSE(filter.saw(LauncherEvent::RANK_LOST));
  }
}

}  // namespace
}  // namespace lockstep
