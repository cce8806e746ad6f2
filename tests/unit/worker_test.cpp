#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "base/error.h"
#include "base/random.h"
#include "base/safetensors.h"
#include "unit/scratch.h"
#include "worker/device/arena.h"
#include "worker/device/cores.h"
#include "worker/device/placement.h"
#include "worker/device/rdma.h"
#include "worker/kernels/update_math.h"
#include "worker/parallel/sum_tree.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

auto refuses(const std::string& words) { return ThrowsMessage<Error>(HasSubstr(words)); }

GpuSurvey gpus(std::size_t count) { return {std::vector<Gpu>(count), "a CPU build"}; }

TEST(Arena, KeepsBlocksApartAndJoinsThemOnceFreed) {
  constexpr std::size_t kCapacity = 1 << 22;
  Arena arena(kCapacity);
  Random random(Purpose::kWeights, {0});
  std::vector<std::span<char>> blocks(50);
  const auto release = [&](std::size_t i) {
    if (blocks[i].empty()) return;
    EXPECT_EQ(std::ranges::count(blocks[i], static_cast<char>(i + 1)), std::ssize(blocks[i]));
    EXPECT_EQ(arena.release(blocks[i].data()), blocks[i].size());
  };
  for (int round = 0; round < 2000; ++round) {
    const std::size_t i = random.next() % blocks.size();
    release(i);
    const std::size_t bytes = 1 + (random.next() % 20'000);
    blocks[i] = {static_cast<char*>(arena.allocate(bytes)), bytes};
    ASSERT_TRUE(arena.holds(blocks[i].data()));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(blocks[i].data()) % 64, 0);
    std::ranges::fill(blocks[i], static_cast<char>(i + 1));
    if (round % 100 == 0) arena.trim();
  }
  EXPECT_FALSE(arena.holds(&random));
  EXPECT_EQ(arena.allocate(kCapacity - 64), nullptr);
  for (std::size_t i = 0; i < blocks.size(); ++i) release(i);
  EXPECT_NE(arena.allocate(kCapacity - 64), nullptr);
}

class Ranks : public Communicator {
 public:
  Ranks(int count, Heartbeat& heartbeat) : Communicator(0, count, {Seconds(1), heartbeat}) {}
  std::string_view name() const override { return "none"; }
  std::shared_ptr<void> allocate(std::size_t /*bytes*/) override { return nullptr; }
  void wait_for(Ticket /*ticket*/, Stream /*stream*/) override {}
  std::unique_ptr<Communicator> split(int /*colour*/) override { return nullptr; }

 private:
  void start(const Collective& /*collective*/, Ticket /*ticket*/, Stream /*stream*/) override {}
  void abort() override {}
};

// The sum, as a formula.
std::string formula_of(const Slices& slices) {
  const SumTree tree(slices);
  const auto push = [](std::vector<std::string>& stack, std::string term, int additions) {
    for (; additions > 0; --additions, stack.pop_back()) term = fmt::format("({}+{})", stack.back(), term);
    stack.push_back(term);
  };
  std::vector<std::vector<std::string>> stacks(slices.ranks);
  for (int slice = 0; slice < slices.count; ++slice) {
    std::vector<std::string>& own = stacks[slices.rank_of(slice)];
    EXPECT_EQ(tree.by_slice[slice].place, std::ssize(own));
    push(own, std::to_string(slice), tree.by_slice[slice].additions);
    EXPECT_LE(std::ssize(own), tree.most_held);
  }
  EXPECT_LE(tree.most_held, std::max(1.0, 2 * std::log2(slices.count)));
  std::vector<std::string> total;
  for (const auto [rank, place, additions] : tree.subtrees) push(total, stacks[rank].at(place), additions);
  EXPECT_EQ(total.size(), 1U);
  return total.front();
}

TEST(SumTree, IsTheSameOnAnyNumberOfRanks) {
  Heartbeat heartbeat;
  EXPECT_EQ(formula_of({Ranks(1, heartbeat), 7}), "(((0+1)+(2+3))+((4+5)+6))");
  for (int slices = 1; slices <= 70; ++slices) {
    const std::string alone = formula_of({Ranks(1, heartbeat), slices});
    for (int ranks = 2; ranks <= slices; ++ranks)
      ASSERT_EQ(formula_of({Ranks(ranks, heartbeat), slices}), alone);
  }
}

TEST(Placement, LocalRanksTakeTheVisibleGpus) {
  EXPECT_EQ(place_rank("auto", gpus(4), 3, true).gpu, 3);
  EXPECT_EQ(place_rank("cuda", gpus(1), 3, true).gpu, 0) << "a scheduler shows each rank one GPU";
  EXPECT_FALSE(place_rank("cpu", gpus(4), 0, true).gpu.has_value());
}

TEST(Placement, NeverFallsBackToTheCpuInSilence) {
  EXPECT_THAT([] { place_rank("cuda", gpus(0), 0, false); }, refuses("no GPU can be used (a CPU build)"));
  EXPECT_THAT(place_rank("auto", gpus(0), 0, true).warning, HasSubstr("this host has GPUs"));
  EXPECT_EQ(place_rank("auto", gpus(0), 0, false).warning, "");
}

TEST(Rdma, SaysWhatKeepsARankFromTheAdapters) {
  const Scratch root;
  constexpr std::uint64_t kUnlimited = -1;
  EXPECT_EQ(rdma_obstacle(root.path, 0), std::nullopt) << "there is no adapter";
  root.put("sys/class/infiniband/mlx5_0", "");
  EXPECT_THAT(rdma_obstacle(root.path, kUnlimited), ::testing::Optional(HasSubstr("/dev/infiniband")));
  root.put("dev/infiniband/uverbs0", "");
  EXPECT_THAT(rdma_obstacle(root.path, 64 << 10), ::testing::Optional(HasSubstr("only 64 KiB")));
  EXPECT_EQ(rdma_obstacle(root.path, kUnlimited), std::nullopt);
}

TEST(Rdma, UcxGetsThePortBehindAnInterface) {
  const Scratch root;
  root.put("sys/class/net/ib1/device/infiniband/mlx5_3", "");
  root.put("sys/class/net/ib1/dev_port", "1\n");
  EXPECT_EQ(ucx_device_of("ib1", root.path), "mlx5_3:2");
  EXPECT_EQ(ucx_device_of("eth0", root.path), "eth0");
}

TEST(Placement, RefusesSharedGpusAndMixedDevices) {
  EXPECT_NO_THROW(check_claims({{"a", "0"}, {"a", "1"}, {"b", "0"}}));
  EXPECT_NO_THROW(check_claims({{"a", ""}, {"a", ""}}));
  EXPECT_THAT([] { check_claims({{"a", "0"}, {"a", "1"}, {"a", "0"}}); },
              refuses("a has 2 visible GPUs for 3 ranks"));
  EXPECT_THAT([] { check_claims({{"a", "0"}, {"b", ""}}); }, refuses("rank 1 on b has no GPU, but rank 0"));
  EXPECT_THAT([] { check_claims({{"a", ""}, {"b", "0"}}); }, refuses("rank 0 on a has no GPU, but rank 1"));
}

TEST(CgroupQuota, IsTheTightestOnThePathInVersion2) {
  const Scratch root;
  root.put("proc/self/cgroup", "0::/pod/job\n");
  root.put("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_FALSE(cgroup_cpu_quota(root.path).has_value());
  root.put("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  root.put("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(cgroup_cpu_quota(root.path), 2.5);
}

TEST(CgroupQuota, IsReadInVersion1) {
  const Scratch root;
  root.put("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n");
  root.put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
  root.put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cgroup_cpu_quota(root.path), 2.0);
}

TEST(Safetensors, EveryTruncationAndHeaderChangeIsRefusedOrStaysInBounds) {
  const std::string file = safetensors_header({{"a", {Element::kFloat32, {2, 3}}},
                                               {"none", {Element::kInt64, {0}}},
                                               {"b", {Element::kUint8, {}}}}) +
                           std::string(25, 'x');
  EXPECT_EQ(read_safetensors({file}).size(), 3U);
  EXPECT_THAT([&] { read_safetensors({file + "x"}); }, refuses("after its last tensor"));
  for (std::size_t at = 0; at < file.size(); ++at) {
    EXPECT_THROW(read_safetensors({file.substr(0, at)}), Error) << at;
    for (const char replacement : {'9', '-', '"', '[', '\xff'}) {
      std::string changed = file;
      changed[at] = replacement;
      std::size_t bytes = 25;
      try {
        const auto records = read_safetensors({changed});
        for (bytes = 0; const NamedArray& record : records) bytes += record.array.bytes.size();
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ExitCode::kBadInput);
      }
      EXPECT_EQ(bytes, 25U);
    }
  }
}

// The library's copy is vectorised for this processor. This file's is the GPU's division of labour, in
// scalars.
TEST(UpdateKernels, GiveTheSameBitsHoweverTheWorkIsDivided) {
  Random random(Purpose::kGeneratedData, {});
  const auto noise = [&](float low) {
    std::vector<float> values(kBlockLength - 5);
    for (float& value : values) value = static_cast<float>(random.uniform(low, 1));
    return values;
  };
  const Block block{0, kBlockLength - 5, 0};
  const Hyper hyper{
      .lr = 0.1, .momentum = 0.9, .beta1 = 0.9, .beta2 = 0.99, .rho = 0.9, .eps = 1e-6, .weight_decay = 0.01};
  const StepStatus status{.gradient_factor = 0.7, .apply = true};
  const float used = 1;
  const std::int64_t step = 3;
  const bool decays = true;
  const auto gradients = noise(-1);
  const double step_scale = 1.5;
  for (int number = 0; number <= static_cast<int>(Rule::kFollow); ++number) {
    const auto rule = static_cast<Rule>(number);
    const std::array before{noise(-1), noise(0), noise(0), noise(0), gradients};
    auto fast = before;
    auto plain = before;
    const auto job = [&](auto& buffers) {
      return UpdateArgs{Dtype::kFloat32,
                        rule,
                        {&block, 1},
                        buffers[0].data(),
                        gradients.data(),
                        buffers[1].data(),
                        buffers[2].data(),
                        buffers[3].data(),
                        &used,
                        &step,
                        &decays,
                        &hyper,
                        &status,
                        1,
                        buffers[4].data(),
                        &step_scale};
    };
    cpu_update_kernels().update(job(fast), nullptr);
    for (int lane = 0; lane < 256; ++lane) update_block<float>(job(plain), block, lane, 256);
    EXPECT_TRUE(fast == plain && fast != before) << number;
  }
}

TEST(LossScale, HalvesOnOverflowAndDoublesAfterAQuietStretch) {
  LossScale scale{1024, 7, LossScale::Mode::kDynamic};
  adapt(scale, StepStatus::Fault::kOverflow);
  for (int step = 1; step < kLossScaleGrowthInterval; ++step) adapt(scale, StepStatus::Fault::kNone);
  EXPECT_EQ(scale.scale, 512);
  adapt(scale, StepStatus::Fault::kNone);
  EXPECT_EQ(scale.scale, 1024);
}

}  // namespace
}  // namespace lockstep
