// The trainer, plus what tests need to watch it and to make it fail. All of it is chosen by variables:
//
//   TEST_RECORD=folder   append each forward pass's inputs and outputs to files there, as float64
//   TEST_BATCHES=folder  write each step's batch there, as <rank>-<count from 0>.safetensors
//   TEST_POISON=x        turn the samples whose first input value is near x into NaN
//   TEST_GATE=pipe       read that to its end before opening the data
//   TEST_DRIFT=rank      that rank nudges a weight in its fifth forward pass
//   TEST_SLEEP=seconds   every forward pass takes that long, on TEST_SLEEP_RANK or on all ranks
//   TEST_KILL=where      TEST_KILL_RANK dies in its fifth `forward` pass or `update`; or, with `stall`, hangs
//                        in that pass
//   TEST_SLOW_SYNC=s     syncing a checkpoint's optimizer file takes that long
//   TEST_READ_ERRORS=n   reading such a file fails that many times
//   TEST_NO_FLOCK=1      the file system has no locks
//   TEST_SYNC=where      do what no CUDA graph can hold, on TEST_SYNC_RANK or on all ranks: read a value back
//                        in `forward` or at the end of `backward`, or query the `stream` there, unseen by
//                        LibTorch
//   TEST_OPERATORS=folder  write each step's operators there, as <rank>-<count from 0>.txt
//   TEST_HOST_VALUE=1    scale the input by the number of forward passes, which a CUDA graph would freeze
//   TEST_REPLAY=rank     a CPU that records and replays steps, except on that rank, where recording fails
//   TEST_FAST_TYPES=0|1  a CPU that is slow, or fast, in both 16-bit types
//   TEST_QUEUE=1         a CPU whose step goes on with garbage after a lost rank, as a GPU's queue does

#include <ATen/ops/linear.h>
#include <ATen/ops/where.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/syscall.h>
#include <torch/library.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "collectives/mpi/world.h"
#include "proto/config.pb.h"
#include "support/operator_log.h"
#include "worker/checkpoint/tensor_files.h"
#include "worker/device/cpu_device.h"
#include "worker/graph/builder.h"
#include "worker/tasks/supervised.h"
#include "worker/trainer/trainer.h"

namespace lockstep {
namespace {

std::optional<double> number(const char* name) {
  return parse_number<double>(environment_value(name).value_or(""));
}
int this_rank() { return launch_from_environment().value_or(Launch{}).rank; }

void record(const at::Tensor& x, const std::string& name) {
  const fs::path folder = environment_value("TEST_RECORD").value_or("");
  OutputFile::append_to(folder / fmt::format("{}-{}.bin", name, this_rank()))
      .write(bytes_of(x.detach().to(at::kCPU, at::kDouble).contiguous()));
}

void synchronize(const std::string& where, const at::Tensor& x, const at::Tensor& weight) {
  if (where == "forward") x.sum().item();
  if (static bool hooked = false; where.empty() || std::exchange(hooked, true)) return;
  weight.register_hook([where](const at::Tensor& gradient) {
    const c10::impl::VirtualGuardImpl device(gradient.device().type());
    if (where == "backward") gradient.sum().item();
    if (where == "stream") device.queryStream(device.getStream(gradient.device()));
  });
}

bool is_fatal(std::string_view where) {
  static std::atomic<int> times = 0;
  return environment_value("TEST_KILL") == where && number("TEST_KILL_RANK") == this_rank() && ++times == 5;
}

at::Tensor meddle(const at::Tensor& x, const at::Tensor& weight) {
  static std::atomic<int> passes = 0;
  if (is_fatal("forward")) ::raise(SIGKILL);
  if (is_fatal("stall")) std::this_thread::sleep_for(std::chrono::hours(1));
  if (++passes == 5 && number("TEST_DRIFT") == this_rank()) weight.variable_data().add_(1e-6);
  if (number("TEST_SLEEP_RANK").value_or(this_rank()) == this_rank())
    std::this_thread::sleep_for(Seconds(number("TEST_SLEEP").value_or(0)));
  if (number("TEST_SYNC_RANK").value_or(this_rank()) == this_rank())
    synchronize(environment_value("TEST_SYNC").value_or(""), x, weight);
  if (number("TEST_HOST_VALUE")) return x * (1 + (1e-9 * passes));
  const auto poison = number("TEST_POISON");
  if (!poison) return x;
  return at::where((x.narrow(2, 0, 1).narrow(3, 0, 1) - *poison).abs() < 1e-3, x * NAN, x);
}

// Adds a linear layer's output to the rows whose first input is large, and does not call it if there are
// none.
at::Tensor sometimes(const at::Tensor& hidden, const at::Tensor& input, const at::Tensor& weight) {
  const at::Tensor chosen = input.narrow(1, 0, 1) > 0.9;
  return chosen.any().item<bool>() ? hidden + (chosen * at::linear(hidden, weight)) : hidden;
}

Model branchy(const ModelRequest& request) {
  return build_model([&](Builder& net, Value image) {
    const Init init{Init::Kind::kUniform, 0.3};
    const Value x = net.flatten(image);
    const Value hidden = net["fc1"].linear(x, request.config.image_size() * request.config.image_size(), 8);
    net.parameter("never", {3}, init);
    const Value mixed =
        net.op("lockstep_test::sometimes", {hidden, x, net.parameter("sometimes", {8, 8}, init)});
    return net["fc2"].linear(mixed, 8, request.outputs);
  });
}

Model normalised_mlp(const ModelRequest& request) {
  return build_model([&](Builder& net, Value image) {
    const Value hidden =
        net["fc1"].linear(net.flatten(image), request.config.image_size() * request.config.image_size(), 8);
    return net["fc2"].linear(net.relu_(net["bn"].batch_norm(hidden, 8)), 8, request.outputs);
  });
}

at::Tensor linger(const at::Tensor& x) {
  const at::Tensor same = x.clone();
  if (same.requires_grad())
    same.register_hook([](const at::Tensor&) { std::this_thread::sleep_for(Seconds(0.4)); });
  return same;
}

Model slow_backward(const ModelRequest& request) {
  return build_model([&](Builder& net, Value image) {
    Value x =
        net["first"].linear(net.flatten(image), request.config.image_size() * request.config.image_size(), 8);
    for (int layer = 0; layer < 12; ++layer)
      x = net[std::to_string(layer)].linear(net.op("lockstep_test::linger", {x}), 8, 8);
    return net["last"].linear(x, 8, request.outputs);
  });
}

void instrument(Graph& graph, const std::string& mode, const std::string& first_weight) {
  const Value input = graph.inputs[0];
  graph.inputs[0] = {graph.value_count++};
  graph.nodes.insert(
      graph.nodes.begin(),
      {"lockstep_test::meddle", {graph.inputs[0], graph.tensors.at(first_weight)}, {input}, ""});
  if (!environment_value("TEST_RECORD")) return;
  graph.nodes.push_back({"lockstep_test::record", {input, mode + "-inputs"}, {}, ""});
  graph.nodes.push_back({"lockstep_test::record", {graph.outputs[0], mode + "-outputs"}, {}, ""});
}

// Keeps a GPU's rules: one address for every batch, and a replay that sees only what it saw when recorded.
class ReplayingCpu : public CpuDevice {
 public:
  std::unique_ptr<Uploader> make_uploader() override { return std::make_unique<FixedUploader>(); }
  bool can_capture() const override { return true; }
  CapturedGraph capture(const std::function<void()>& work, Communicator& /*peers*/) override {
    if (number("TEST_REPLAY") == this_rank()) throw failure("this rank can't record");
    // Lockstep's kernels are no operators and can't be replayed, so the host code runs again. It must then
    // call the same operators with the same arguments each time.
    return [work, recorded = std::vector<std::string>()]() mutable {
      const std::vector<std::string> calls = split(log_operators(at::kCPU, work), "\n");
      if (recorded.empty()) recorded = calls;
      if (calls == recorded) return;
      const auto stale = std::ranges::mismatch(recorded, calls).in1;
      throw failure("a replay would repeat '{}'", stale == recorded.end() ? "too little" : *stale);
    };
  }

 private:
  struct FixedUploader : Uploader {
    bool idle() override { return true; }
    Tensors upload(const Tensors& host, std::int64_t rows) override {
      for (std::size_t i = 0; i < host.size(); ++i) {
        if (i == inputs.size()) inputs.push_back(host[i].clone());
        inputs[i].copy_(host[i]);
      }
      return rows_of(inputs, 0, rows);
    }
    Tensors inputs;
  };
};

// Once a rank is lost, its wait ends as if the sums had come, and leaves ones in their place.
class GarblingPeers : public Communicator {
 public:
  GarblingPeers(Communicator& host, Deadline deadline)
      : Communicator(host.rank(), host.size(), deadline), host_(host) {}

  std::string_view name() const override { return "garbling MPI"; }
  std::shared_ptr<void> allocate(std::size_t bytes) override { return allocate_on_host(bytes); }
  std::unique_ptr<Communicator> split(int colour) override { return host_.split(colour); }
  void wait_for(Ticket /*ticket*/, Stream /*stream*/) override {
    const std::vector<Buffer> buffers = std::exchange(started_, {});
    try {
      host_.wait();
    } catch (const Error&) {
      give_up();
      for (const Buffer& buffer : buffers) std::fill_n(static_cast<double*>(buffer.data), buffer.count, 1.0);
    }
  }

 private:
  void start(const Collective& collective, Ticket /*ticket*/, Stream /*stream*/) override {
    if (collective.kind == Collective::Kind::kBroadcast) {
      host_.broadcast(collective.buffer, collective.root);
      return;
    }
    if (collective.kind != Collective::Kind::kAllReduce || collective.buffer.type != DataType::kFloat64)
      throw failure("TEST_QUEUE takes only unsharded runs in float64");
    host_.all_reduce(started_.emplace_back(collective.buffer));
  }
  void abort() override {}

  Communicator& host_;
  std::vector<Buffer> started_;
};

class QueuingCpu : public CpuDevice {
 public:
  std::unique_ptr<Communicator> connect(Communicator& host, Deadline deadline) override {
    return std::make_unique<GarblingPeers>(host, deadline);
  }
};

class CpuOfGivenTypes : public CpuDevice {
 public:
  bool is_fast_in(at::ScalarType /*type*/) const override { return number("TEST_FAST_TYPES") == 1; }
};

// It dies when it has updated its weights, before it has told anyone.
class MortalCpu : public CpuDevice {
 public:
  UpdateKernels kernels() const override {
    UpdateKernels kernels = cpu_update_kernels();
    kernels.update = [](const UpdateArgs& job, void* stream) {
      cpu_update_kernels().update(job, stream);
      if (is_fatal("update")) ::raise(SIGKILL);
    };
    return kernels;
  }
};

class Wrapper : public Task {
 public:
  explicit Wrapper(std::unique_ptr<Task> task) : task_(std::move(task)) {}

  const Dataset& dataset(Split split) const override { return task_->dataset(split); }
  std::vector<Learner*> learners() override { return task_->learners(); }
  void train(Step& step) override { task_->train(step); }
  bool can_replay() const override { return task_->can_replay(); }
  at::Tensor evaluate(const Batch& batch, Split split) override { return task_->evaluate(batch, split); }
  std::size_t evaluation_sums() const override { return task_->evaluation_sums(); }
  Evaluation summarise(std::span<const double> sums) const override { return task_->summarise(sums); }
  Assets assets() const override { return task_->assets(); }

 private:
  std::unique_ptr<Task> task_;
};

class KeepingBatches : public Wrapper {
 public:
  using Wrapper::Wrapper;

  void train(Step& step) override {
    step.count([this](const Batch& batch) {
      NamedTensors fields;
      for (std::size_t i = 0; i < batch.tensors.size(); ++i)
        fields.push_back({fmt::format("{} {}", i, batch.names[i]), batch[i].cpu()});
      fields.push_back({"sample_ids", to_tensor(array_of(Element::kInt64, batch.sample_ids))});
      OutputFile file = OutputFile::create(fmt::format(
          "{}/{}-{}.safetensors", environment_value("TEST_BATCHES").value_or(""), this_rank(), steps_++));
      write_tensors(fields, [&](std::string_view bytes) { file.write(bytes); });
      return at::Tensor();
    });
    Wrapper::train(step);
  }

 private:
  int steps_ = 0;
};

class LoggingOperators : public Wrapper {
 public:
  using Wrapper::Wrapper;

  void train(Step& step) override {
    const at::Device device = learners().front()->store.weights().device();
    OutputFile::create(
        fmt::format("{}/{}-{}.txt", environment_value("TEST_OPERATORS").value_or(""), this_rank(), steps_++))
        .write(log_operators(device, [&] { Wrapper::train(step); }));
  }

 private:
  int steps_ = 0;
};

// Classification, from a disk that is slow on TEST_SLEEP_RANK.
class SlowLoading : public Wrapper, Dataset {  // NOLINT(misc-multiple-inheritance): both are interfaces
 public:
  explicit SlowLoading(const Context& context) : Wrapper(make_classification(context)) {}

  const Dataset& dataset(Split /*split*/) const override { return *this; }

 private:
  const Dataset& data() const { return Wrapper::dataset(Split::kTrain); }
  std::int64_t size() const override { return data().size(); }
  std::vector<Field> fields() const override { return data().fields(); }
  std::string fingerprint() const override { return data().fingerprint(); }
  void read(SampleKey key, std::span<std::byte* const> places) const override {
    if (number("TEST_SLEEP_RANK") == this_rank()) std::this_thread::sleep_for(Seconds(0.025));
    data().read(key, places);
  }
};

// Reports the loss under names that suggest the wrong goal.
class Misnamed : public Wrapper {
 public:
  explicit Misnamed(const Context& context) : Wrapper(make_classification(context)) {}

  Evaluation summarise(std::span<const double> sums) const override {
    Evaluation evaluation = Wrapper::summarise(sums);
    const double loss = evaluation.metrics.front().number();
    evaluation.metrics.push_back({"bits", loss, Goal::kLower});
    evaluation.metrics.push_back({"negated_loss", -loss, Goal::kHigher});
    evaluation.metrics.push_back({"unstated_error", loss});
    return evaluation;
  }
};

// This task keeps, as state that is no weight, where each step's batch began.
class Remembering : public Wrapper, Stateful {  // NOLINT(misc-multiple-inheritance): both are interfaces
 public:
  explicit Remembering(const Context& context) : Wrapper(make_classification(context)) {}

  Statefuls statefuls() override { return {{"memory", this}}; }
  void train(Step& step) override {
    positions_.push_back(step.cursor().position + (number("TEST_DRIFT_RANK") == this_rank() ? 1 : 0));
    Wrapper::train(step);
  }

 private:
  StateDict state_dict() const override {
    return {{{"positions", to_tensor(array_of(Element::kInt64, positions_))}},
            fmt::format("{{\"steps\": {}}}", positions_.size())};
  }
  void load_state_dict(const StateDict& state) override {
    const at::Tensor& stored = state.tensors.at(0).tensor;
    positions_.assign(stored.const_data_ptr<std::int64_t>(),
                      stored.const_data_ptr<std::int64_t>() + stored.numel());
  }

  std::vector<std::int64_t> positions_;
};

Registry test_registry() {
  Registry registry = built_ins();
  registry.tasks.push_back(
      {"remembering", "", [](const Context& context) { return std::make_unique<Remembering>(context); }});
  registry.tasks.push_back(
      {"slow_loading", "", [](const Context& context) { return std::make_unique<SlowLoading>(context); }});
  registry.tasks.push_back(
      {"misnamed", "", [](const Context& context) { return std::make_unique<Misnamed>(context); }});
  registry.optimizers.push_back({{"heavy_ball", "", "rho"}, [](const TrainerConfig& config, int /*member*/) {
                                   return UpdateRule{
                                       Rule::kMomentum, {"momentum_buffer"}, {.momentum = config.rho(0)}};
                                 }});
  registry.optimizers.push_back(
      {{"stateless"}, [](const TrainerConfig&, int) { return UpdateRule{Rule::kAdam}; }});
  registry.schedules.push_back(
      {{"halved"}, [](const TrainerConfig&, int, double base, SchedulePoint) { return base / 2; }});
  registry.models.push_back({"branchy", "a layer that some batches use, and one that none does", branchy});
  registry.models.push_back({"normalised_mlp", "BatchNorm after a linear layer", normalised_mlp});
  registry.models.push_back({"slow_backward", "twelve layers that each take 0.4 s there", slow_backward});
  for (Registry::ModelEntry& entry : registry.models) {
    entry.make = [make = entry.make](const ModelRequest& request) {
      Model model = make(request);
      instrument(model.training, "train", model.tensors[0].name);
      instrument(model.evaluation, "eval", model.tensors[0].name);
      return model;
    };
  }
  for (Registry::TaskEntry& entry : registry.tasks) {
    entry.make = [make = entry.make](const Context& context) -> std::unique_ptr<Task> {
      try_read_file(environment_value("TEST_GATE").value_or(""));
      if (environment_value("TEST_BATCHES")) return std::make_unique<KeepingBatches>(make(context));
      if (environment_value("TEST_OPERATORS")) return std::make_unique<LoggingOperators>(make(context));
      return make(context);
    };
  }
  if (number("TEST_REPLAY")) registry.open_cpu = [] { return std::make_unique<ReplayingCpu>(); };
  if (number("TEST_KILL_RANK")) registry.open_cpu = [] { return std::make_unique<MortalCpu>(); };
  if (number("TEST_FAST_TYPES")) registry.open_cpu = [] { return std::make_unique<CpuOfGivenTypes>(); };
  if (number("TEST_QUEUE")) registry.open_cpu = [] { return std::make_unique<QueuingCpu>(); };
  return registry;
}

fs::path file_name_of(int fd) { return fs::read_symlink("/proc/self/fd/" + std::to_string(fd)).filename(); }

}  // namespace
}  // namespace lockstep

// These take the place of the C library's.
extern "C" int fsync(int fd) {
  if (lockstep::file_name_of(fd) == "optimizer.safetensors") {
    std::this_thread::sleep_for(lockstep::Seconds(lockstep::number("TEST_SLOW_SYNC").value_or(0)));
  }
  return static_cast<int>(::syscall(SYS_fsync, fd));
}

extern "C" int flock(int fd, int operation) noexcept {
  if (!lockstep::number("TEST_NO_FLOCK")) return static_cast<int>(::syscall(SYS_flock, fd, operation));
  errno = ENOSYS;
  return -1;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): its own are reserved
extern "C" ssize_t read(int fd, void* buffer, std::size_t count) {
  static std::atomic<int> errors = static_cast<int>(lockstep::number("TEST_READ_ERRORS").value_or(0));
  if (errors <= 0 || lockstep::file_name_of(fd) != "optimizer.safetensors")
    return ::syscall(SYS_read, fd, buffer, count);
  --errors;
  errno = EIO;
  return -1;
}

int main(int argc, char** argv) try {
  torch::Library operators(torch::Library::DEF, "lockstep_test", std::nullopt, __FILE__, __LINE__);
  operators.def("record", lockstep::record)
      .def("linger", lockstep::linger)
      .def("meddle", lockstep::meddle)
      .def("sometimes", lockstep::sometimes);
  return lockstep::run_trainer({argv + 1, argv + argc}, lockstep::test_registry());
} catch (...) {
  std::terminate();
}
