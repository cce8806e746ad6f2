#include "loader/python/processes.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "base/child.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr int kPollMilliseconds = 100;
constexpr int kPollsForLastWords = 10;
constexpr Seconds kTimeForAStack{0.3};
constexpr std::size_t kLongestStack = 64 << 10;

// A worker keeps its status at the start of its memory, for when it can't answer. The payload follows.
struct WorkerStatus {
  std::int64_t pid = 0;
  std::int64_t fetches = 0;  // A change in this count shows that the worker makes progress.
  std::int64_t sample = -1;  // the sample being fetched; -1 when idle, -2 while collating
  std::int64_t evaluation = 0;

  static WorkerStatus of(const Descriptor& memory) {
    WorkerStatus found;
    return ::pread(memory.get(), &found, sizeof found, 0) == sizeof found ? found : WorkerStatus();
  }

  std::string text(std::string_view what) const {
    const std::string place = sample >= 0    ? fmt::format(" in sample {} of the {} data", sample,
                                                           evaluation != 0 ? "evaluation" : "training")
                              : sample == -2 ? " while collating"
                                             : "";
    return fmt::format("the data process{} {}{}", pid > 0 ? fmt::format(" {}", pid) : "", what, place);
  }
};

template <typename Transfer, typename Byte>
void transfer_all(Transfer transfer, const Descriptor& memory, std::span<Byte> bytes, off_t& offset) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(transfer(memory.get(), bytes.data(), bytes.size(), offset));
    if (count <= 0) throw failure("cannot share memory with the data process: {}", describe_errno());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

// Appends to `text` what arrives within one poll. Returns false at the end of the stream.
bool receive_some(const Descriptor& socket, std::string& text) {
  pollfd ready{socket.get(), POLLIN, 0};
  if (::poll(&ready, 1, kPollMilliseconds) <= 0) return true;
  std::array<char, 4096> piece{};
  const ssize_t count = TEMP_FAILURE_RETRY(::recv(socket.get(), piece.data(), piece.size(), 0));
  text.append(piece.data(), std::max<ssize_t>(count, 0));
  return count > 0;
}

std::string contents_of(const Descriptor& file) {
  std::string text(kLongestStack, '\0');
  text.resize(std::max<ssize_t>(0, ::pread(file.get(), text.data(), text.size(), 0)));
  return text;
}

TracedError traced(ExitCode code, const std::string& cause, std::string_view traceback) {
  traceback = traceback.substr(0, traceback.find_last_not_of('\n') + 1);
  return {code, traceback.empty() ? cause : fmt::format("{}\n{}", cause, traceback)};
}

}  // namespace

DataProcesses::DataProcesses(Options options) : options_(std::move(options)), workers_(options_.workers) {
  std::vector<Descriptor> far_ends;
  std::vector<int> inherited;
  for (Worker& worker : workers_) {
    std::array ends{-1, -1};
    // Unlike shm_open's, this memory is not limited by the size of /dev/shm, and needs no cleaning up.
    worker.memory = Descriptor(::memfd_create("lockstep-batches", MFD_CLOEXEC));
    worker.stack = Descriptor(::memfd_create("lockstep-stack", MFD_CLOEXEC));
    if (!worker.memory || !worker.stack ||
        ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      throw failure("cannot connect {} data processes: {}", options_.workers, describe_errno());
    worker.socket = Descriptor(ends[0]);
    inherited.insert(inherited.end(),
                     {far_ends.emplace_back(ends[1]).get(), worker.memory.get(), worker.stack.get()});
    free_.push_back(&worker);
  }
  if (options_.fork) {
    supervisor_ = options_.fork(inherited);
  } else {
    spawn(inherited);
  }
}

void DataProcesses::spawn(const std::vector<int>& inherited) {
  const int first = std::ranges::max(inherited) + 1;
  std::map<int, int> descriptors;
  for (int number = first; const int descriptor : inherited) descriptors[number++] = descriptor;
  // Without a fixed hash seed, each rank would number a set of labels in another order.
  const std::vector<std::string> words{"env",
                                       "OMP_NUM_THREADS=1",
                                       "PYTHONHASHSEED=" + environment_value("PYTHONHASHSEED").value_or("0"),
                                       options_.python,
                                       "-u",
                                       "-m",
                                       "lockstep._serve",
                                       options_.source,
                                       std::to_string(::getpid()),
                                       std::to_string(first),
                                       std::to_string(options_.workers)};
  supervisor_ = spawn_in_own_group(words, descriptors);
}

DataProcesses::~DataProcesses() { end_group(supervisor_); }

void DataProcesses::kill() const { ::kill(-supervisor_, SIGKILL); }

nlohmann::json DataProcesses::ask(const nlohmann::json& request, const Payload& payload) {
  std::unique_lock lock(mutex_);
  freed_.wait(lock, [this] { return !free_.empty(); });
  const auto give_back = [this](Worker* used) {
    const std::scoped_lock briefly(mutex_);
    free_.push_back(used);
    freed_.notify_one();
  };
  const std::unique_ptr<Worker, decltype(give_back)> worker(free_.front(), give_back);
  free_.pop_front();
  lock.unlock();
  return exchange(*worker, request, payload);
}

nlohmann::json DataProcesses::exchange(Worker& worker, const nlohmann::json& request,
                                       const Payload& payload) const {
  if (worker.loss) std::rethrow_exception(worker.loss);
  off_t offset = sizeof(WorkerStatus);
  if (payload.given)
    payload.given(
        [&](std::string_view piece) { transfer_all(::pwrite, worker.memory, std::span(piece), offset); });
  // A failed send is ignored, because await_reply() reports why the worker is gone.
  const std::string line = dump_json(request) + "\n";
  TEMP_FAILURE_RETRY(::send(worker.socket.get(), line.data(), line.size(), MSG_NOSIGNAL));

  nlohmann::json reply;
  try {
    reply = await_reply(worker, payload);
  } catch (const Error&) {
    worker.loss = std::current_exception();
    throw;
  }
  if (reply.contains("error"))
    throw traced(ExitCode::kBadInput, reply["error"], reply.value("traceback", ""));
  if (!payload.wanted) return reply;
  offset = sizeof(WorkerStatus);
  for (const std::span<std::byte> place : payload.wanted(reply))
    transfer_all(::pread, worker.memory, place, offset);
  return reply;
}

// A reply is one line. If the worker dies, the supervisor sends one that says so.
nlohmann::json DataProcesses::await_reply(const Worker& worker, const Payload& payload) const {
  std::string text;
  WorkerStatus last;
  // Idle time is counted in polls, so that a job that was suspended as a whole does not time out on waking.
  for (Seconds idle(0); receive_some(worker.socket, text);
       idle += std::chrono::milliseconds(kPollMilliseconds)) {
    if (text.ends_with('\n')) {
      // A line that the worker had begun may stand before the supervisor's.
      auto reply = parse_json(split(text, "\n").back(), "the data process's reply");
      if (!reply.contains("died")) return reply;
      throw traced(ExitCode::kRankLost,
                   WorkerStatus::of(worker.memory).text(reply["died"].get<std::string>()),
                   contents_of(worker.stack));
    }
    if (payload.while_waiting) payload.while_waiting();
    const WorkerStatus now = WorkerStatus::of(worker.memory);
    if (now.fetches != std::exchange(last, now).fetches) idle = {};
    const Seconds limit =
        !payload.wanted && now.sample == -1 ? options_.other_timeout : options_.sample_timeout;
    if (idle < limit) continue;
    if (now.pid > 0) ::kill(static_cast<pid_t>(now.pid), SIGUSR2);
    std::this_thread::sleep_for(kTimeForAStack);
    throw traced(ExitCode::kRankLost, now.text(fmt::format("has hung for {:g} s", limit.count())),
                 contents_of(worker.stack));
  }
  const std::string end = end_of_supervisor();
  if (options_.fork || WorkerStatus::of(worker.memory).pid > 0 || end.starts_with("was killed"))
    throw Error(ExitCode::kRankLost, fmt::format("the data process {} {}", supervisor_, end));
  throw bad_input(
      "{} {} before it had loaded {}; --python names the interpreter, which needs the lockstep package",
      options_.python, end, options_.source);
}

// Describes how the supervisor ended. Only the destructor reaps it, so that its pid is not reused.
std::string DataProcesses::end_of_supervisor() const {
  for (int poll = 0; poll < kPollsForLastWords; ++poll) {
    siginfo_t end{};
    if (::waitid(P_PID, supervisor_, &end, WEXITED | WNOHANG | WNOWAIT) == 0 && end.si_pid != 0)
      return fmt::format("{} {}", end.si_code == CLD_EXITED ? "exited with code" : "was killed by signal",
                         end.si_status);
    std::this_thread::sleep_for(std::chrono::milliseconds(kPollMilliseconds));
  }
  return "has closed its socket";
}

}  // namespace lockstep
