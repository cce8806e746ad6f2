// mpirun -np N bench_all_reduce BYTES REPEATS [mpi]: prints the median seconds of a float32 all-reduce.

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/text.h"
#include "collectives/exchange.h"
#include "collectives/mpi/world.h"

int main(int argc, char** argv) try {
  using namespace lockstep;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::size_t bytes = std::stoul(arguments.at(0));
  std::vector<double> seconds(std::stoul(arguments.at(1)));
  World world(/*share_memory=*/arguments.size() < 3);
  Heartbeat heartbeat;
  const auto peers = world.connect({Seconds(60), heartbeat});
  const auto values = peers->allocate(bytes);  // as gradients are
  std::memset(values.get(), 0, bytes);
  for (double& time : seconds) {
    any_rank(*peers, false);
    const auto began = Clock::now();
    peers->all_reduce({values.get(), bytes / sizeof(float), DataType::kFloat32});
    peers->wait();
    time = since(began).count();
  }
  std::ranges::sort(seconds);
  if (world.rank() == 0) fmt::print("{}\n", seconds.at(seconds.size() / 2));
  world.leave();
} catch (...) {
  std::terminate();
}
