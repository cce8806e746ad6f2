// mpirun -np N bench_all_reduce BYTES REPEATS [mpi]: prints the median seconds of a float32 all-reduce.

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "collectives/exchange.h"
#include "collectives/mpi/world.h"

int main(int argc, char** argv) try {
  using namespace lockstep;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::vector<float> values(std::stoul(arguments.at(0)) / sizeof(float));
  std::vector<double> seconds(std::stoul(arguments.at(1)));
  World world(/*share_memory=*/arguments.size() < 3);
  Pulse pulse;
  const auto peers = world.connect({Seconds(60), pulse});
  for (double& time : seconds) {
    any_rank(*peers, false);
    const auto began = Clock::now();
    peers->all_reduce({values.data(), values.size(), DataType::kFloat32});
    peers->wait();
    time = since(began).count();
  }
  std::ranges::sort(seconds);
  if (world.rank() == 0) fmt::print("{}\n", seconds.at(seconds.size() / 2));
  world.leave();
} catch (...) {
  std::terminate();
}
