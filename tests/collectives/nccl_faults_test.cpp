// How the NCCL back end meets failures, against the double. Needs at least two ranks.

#include <gmock/gmock.h>

#include "base/error.h"
#include "collectives/back_end.h"
#include "double.h"

namespace lockstep::testing {
namespace {

using nccl_double::script;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Property;
using ::testing::Throws;

constexpr Seconds kShort{0.1};

auto loses_a_rank(const std::string& words) {
  return Throws<Error>(
      AllOf(Property(&Error::code, ExitCode::kRankLost), Property(&Error::what, HasSubstr(words))));
}

class NcclFaults : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_GE(host().size(), 2);
    nccl_double::reset();
  }
  void TearDown() override { nccl_double::reset(); }

  void launch(BackEnd& back_end) {
    back_end.peers().all_reduce({&value, 1, DataType::kFloat32}, back_end.stream());
    back_end.peers().wait(back_end.stream());
  }

  float value = 1;
};

TEST_F(NcclFaults, ACleanEndFinalizesThenDestroysAndNeverAborts) {
  {
    BackEnd back_end;
    launch(back_end);
    EXPECT_EQ(value, 1) << "wait() must not block the host";
    back_end.peers().close();
  }
  EXPECT_EQ(value, static_cast<float>(host().size()));
  EXPECT_EQ(script().ending, "finalize destroy ");
  EXPECT_EQ(script().aborts, 0);
}

TEST_F(NcclFaults, InitialisationHasADeadline) {
  script().calls_stay_in_progress = true;
  EXPECT_THAT([] { BackEnd{kShort}; }, loses_a_rank("NCCL made no progress"));
  EXPECT_EQ(script().aborts, 1);
}

TEST_F(NcclFaults, ALaunchThatStaysInProgressHasADeadline) {
  BackEnd back_end(kShort);
  script().calls_stay_in_progress = true;
  EXPECT_THAT([&] { launch(back_end); }, loses_a_rank("all_reduce of 4 bytes"));
  EXPECT_EQ(script().aborts, 1);
}

TEST_F(NcclFaults, AHungKernelIsAbortedOnceAndTheCommunicatorStaysDead) {
  {
    BackEnd back_end(kShort);
    script().kernels_hang = true;
    launch(back_end);
    EXPECT_THAT([&] { back_end.finish(); }, loses_a_rank("NCCL made no progress"));
    EXPECT_THAT([&] { launch(back_end); }, loses_a_rank("after it had failed"));
  }
  EXPECT_EQ(script().aborts, 1);
  EXPECT_EQ(script().ending, "");
}

TEST_F(NcclFaults, ABackgroundErrorEndsTheWaitBeforeItsDeadline) {
  BackEnd back_end(Seconds(3600));
  script().kernels_hang = true;
  launch(back_end);
  script().background_error = ncclRemoteError;
  EXPECT_THAT([&] { back_end.finish(); }, loses_a_rank("remote process exited"));
  EXPECT_EQ(script().aborts, 1);
}

TEST_F(NcclFaults, AnAbortThatHangsIsLeftBehind) {
  BackEnd back_end(kShort);
  script().kernels_hang = script().abort_hangs = true;
  launch(back_end);
  EXPECT_THAT([&] { back_end.finish(); }, loses_a_rank("NCCL made no progress"));
}

}  // namespace
}  // namespace lockstep::testing
