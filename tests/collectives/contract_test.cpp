// What every back end promises. Run as: mpirun -np N contract_<back end> N

#include <gtest/gtest.h>

#include <thread>
#include <utility>
#include <vector>

#include "base/random.h"
#include "base/text.h"
#include "collectives/back_end.h"
#include "collectives/exchange.h"
#include "collectives/mpi/world.h"

namespace lockstep::testing {
namespace {

Communicator* job = nullptr;
int expected_ranks = 0;

class Contract : public ::testing::Test {
 protected:
  template <typename T>
  struct Array {
    std::vector<T> values;
    std::shared_ptr<void> memory;
    Buffer buffer;
  };

  void SetUp() override { ASSERT_EQ(peers.size(), expected_ranks); }
  void TearDown() override { peers.close(); }

  template <typename T, typename Function>
  Array<T> put(DataType type, std::size_t count, const Function& value_at) {
    Array<T> array{std::vector<T>(count), peers.allocate(count * sizeof(T))};
    for (std::size_t i = 0; i < count; ++i) array.values[i] = static_cast<T>(value_at(i));
    array.buffer = {array.memory.get(), count, type};
    back_end.copy(array.buffer.data, array.values.data(), array.buffer.bytes());
    return array;
  }

  template <typename T>
  std::vector<T> get(const Array<T>& array) {
    peers.wait(stream);
    return read(array);
  }

  template <typename T>
  std::vector<T> read(const Array<T>& array) {
    std::vector<T> values(array.values.size());
    back_end.copy(values.data(), array.buffer.data, array.buffer.bytes());
    back_end.finish();
    return values;
  }

  template <typename T>
  void check_sums(DataType type, std::size_t period = 1000) {
    const int rank_sum = size * (size + 1) / 2;
    for (const std::size_t count : {0, 1, 3, 1000, 700'001}) {
      const auto array = put<T>(type, count, [&](std::size_t i) { return (rank + 1) * (i % period); });
      peers.all_reduce(array.buffer, stream);
      const auto sums = get(array);
      for (std::size_t i = 0; i < count; ++i)
        ASSERT_EQ(static_cast<double>(sums[i]), (i % period) * rank_sum) << i << " of " << count;
    }
  }

  BackEnd back_end;
  Communicator& peers = back_end.peers();
  Stream stream = back_end.stream();
  const int rank = peers.rank();
  const int size = peers.size();
};

TEST_F(Contract, AllReduceSumsEveryTypeAndLength) {
  check_sums<float>(DataType::kFloat32);
  check_sums<double>(DataType::kFloat64);
  check_sums<std::int64_t>(DataType::kInt64);
  check_sums<_Float16>(DataType::kFloat16, 7);  // These sums are small enough to be exact in 16 bits.
  check_sums<__bf16>(DataType::kBFloat16, 7);
}

TEST_F(Contract, ATicketIsWaitedForWithoutTheCollectivesAfterIt) {
  const std::unique_ptr<Communicator> side = host().split(0);
  const auto first = put<float>(DataType::kFloat32, 100, [](std::size_t) { return 1; });
  const auto second = put<float>(DataType::kFloat32, 100, [](std::size_t) { return 2; });
  const Ticket ticket = peers.all_reduce(first.buffer, stream);
  // Only rank 0 has started the second collective, and the others start theirs once it has its result.
  if (rank == 0) peers.all_reduce(second.buffer, stream);
  peers.wait_for(ticket, stream);
  EXPECT_EQ(read(first).back(), size);
  any_rank(*side, true);
  if (rank != 0) peers.all_reduce(second.buffer, stream);
  EXPECT_EQ(get(second).back(), 2 * size);
  side->close();
}

TEST_F(Contract, SplitGivesEachColourItsOwnCollectives) {
  const std::unique_ptr<Communicator> group = peers.split(rank % 2 == 0 ? 7 : -3);
  EXPECT_EQ(group->rank(), rank / 2);
  EXPECT_EQ(group->size(), (size + 1 - (rank % 2)) / 2);
  const auto array = put<double>(DataType::kFloat64, 300'007, [&](std::size_t) { return 1 << rank; });
  group->wait_for(group->all_reduce(array.buffer, stream), stream);
  int expected = 0;
  for (int other = rank % 2; other < size; other += 2) expected += 1 << other;
  EXPECT_EQ(read(array).back(), expected);
  group->close();
}

TEST_F(Contract, EveryRankGetsTheSameBitsEveryTime) {
  std::vector<std::string> results;
  for (int round = 0; round < 2; ++round) {
    Random random(Purpose::kGeneratedData, {rank});
    const auto array =
        put<float>(DataType::kFloat32, 300'007, [&](std::size_t) { return random.uniform(-1, 1); });
    peers.all_reduce(array.buffer, stream);
    const auto sums = get(array);
    results.emplace_back(reinterpret_cast<const char*>(sums.data()), array.buffer.bytes());
  }
  EXPECT_TRUE(results[0] == results[1]);
  EXPECT_FALSE(odd_one_out(host(), results[0]).has_value());
}

TEST_F(Contract, BroadcastWorksFromEveryRoot) {
  for (int root = 0; root < size; ++root) {
    const auto array = put<std::uint8_t>(DataType::kByte, 2'500'003, [&](std::size_t i) { return i + rank; });
    peers.broadcast(array.buffer, root, stream);
    const auto bytes = get(array);
    for (std::size_t i = 0; i < bytes.size(); ++i) ASSERT_EQ(bytes[i], static_cast<std::uint8_t>(i + root));
  }
}

TEST_F(Contract, AllGatherOrdersPartsByRank) {
  const auto array = put<std::int64_t>(DataType::kInt64, 5UL * size,
                                       [&](std::size_t i) { return std::cmp_equal(i / 5, rank) ? i : 999; });
  peers.all_gather(array.buffer, stream);
  for (std::int64_t i = 0; const std::int64_t value : get(array)) EXPECT_EQ(value, i++);
}

TEST_F(Contract, ReduceScatterAndAllGatherMakeAnAllReduce) {
  for (const std::size_t part : {1, 64, 300'007}) {
    const auto array =
        put<double>(DataType::kFloat64, part * size, [&](std::size_t i) { return (rank + 1) * i; });
    peers.reduce_scatter(array.buffer, stream);
    peers.all_gather(array.buffer, stream);
    for (std::int64_t i = 0; const double sum : get(array)) ASSERT_EQ(sum, i++ * size * (size + 1) / 2);
  }
}

TEST_F(Contract, AllToAllGivesEachRankItsPartOfEveryBuffer) {
  for (const std::size_t part : {1, 64, 300'007}) {
    const auto sent =
        put<double>(DataType::kFloat64, part * size, [&](std::size_t i) { return (i * size) + rank; });
    const auto received = put<double>(DataType::kFloat64, part * size, [](std::size_t) { return -1; });
    if (size == 1) {
      EXPECT_THROW(peers.all_to_all(sent.buffer, received.buffer.data, stream), std::invalid_argument);
      continue;
    }
    peers.all_to_all(sent.buffer, received.buffer.data, stream);
    const auto values = get(received);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::size_t sender = i / part;
      ASSERT_EQ(values[i], (((rank * part) + (i % part)) * size) + sender);
    }
  }
}

TEST_F(Contract, CollectivesRunInOrderThoughARankIsLate) {
  if (rank == size - 1) std::this_thread::sleep_for(Seconds(0.05));
  const auto array = put<double>(DataType::kFloat64, 1, [&](std::size_t) { return rank + 1; });
  peers.broadcast(array.buffer, size - 1, stream);
  for (int i = 0; i < 3; ++i) peers.all_reduce(array.buffer, stream);
  EXPECT_EQ(get(array)[0], size * size * size * size);
}

TEST_F(Contract, RefusesImpossibleArguments) {
  EXPECT_THROW(peers.broadcast({nullptr, 0, DataType::kByte}, size, stream), std::invalid_argument);
}

TEST(Exchange, SumsMemoryThatTheBackEndDidNotAllocate) {
  std::vector<double> values(400'003);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i * (host().rank() + 1));
  sum_over_ranks(host(), values);
  for (std::int64_t i = 0; const double sum : values)
    ASSERT_EQ(sum, i++ * host().size() * (host().size() + 1) / 2);
  const auto texts = gather_texts(host(), std::string(300'000, static_cast<char>('a' + host().rank())));
  for (char letter = 'a'; const std::string& text : texts)
    ASSERT_TRUE(text == std::string(300'000, letter++));
}

TEST(Exchange, OneRanksErrorBecomesEveryones) {
  const std::string last_host = gather_texts(host(), host_name()).back();
  try {
    together(host(), [] {
      if (host().rank() == host().size() - 1) throw bad_input("no such file");
    });
    FAIL() << "nothing was thrown";
  } catch (const AgreedError& error) {
    EXPECT_EQ(error.code(), ExitCode::kBadInput);
    EXPECT_EQ(error.what(),
              (host().size() == 1 ? "" : fmt::format("rank {} on {}: ", host().size() - 1, last_host)) +
                  "no such file");
  }
}

}  // namespace

Communicator& host() { return *job; }

}  // namespace lockstep::testing

int main(int argc, char** argv) {
  using namespace lockstep;
  ::testing::InitGoogleTest(&argc, argv);
  lockstep::testing::expected_ranks = parse_number<int>(argc == 2 ? argv[1] : "").value_or(0);
  World world(!environment_value("TEST_WITHOUT_SHARED_MEMORY"));
  Heartbeat heartbeat;
  const auto host = world.connect({Seconds(30), heartbeat});
  lockstep::testing::job = host.get();
  const bool failed = any_rank(*host, RUN_ALL_TESTS() != 0);
  world.leave();
  return failed ? 1 : 0;
}
