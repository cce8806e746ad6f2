// What all entry points share: the lock, the log, the last error and the planned failure.

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "double.h"

namespace cuda_double {
namespace {

long this_rank() { return setting("OMPI_COMM_WORLD_RANK").value_or(0); }

bool is_planned_failure(std::string_view name) {
  static const char* const planned = std::getenv("DOUBLE_FAIL");
  static long calls_left = setting("DOUBLE_FAIL_NTH").value_or(1);
  if (planned == nullptr || setting("DOUBLE_FAIL_RANK").value_or(this_rank()) != this_rank()) return false;
  const bool named =
      name == planned || (std::string(name) + " in capture" == planned && thread_is_capturing());
  return named && --calls_left == 0;
}

std::FILE* open_log() {
  const char* folder = std::getenv("DOUBLE_LOG");
  if (folder == nullptr) return nullptr;
  return std::fopen((std::string(folder) + "/" + std::to_string(this_rank()) + ".log").c_str(), "w");
}

}  // namespace

std::optional<long> setting(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::optional(std::stol(text)) : std::nullopt;
}

void log(std::string_view line) {
  static std::FILE* const file = open_log();
  if (file == nullptr) return;
  std::fprintf(file, "%.*s\n", static_cast<int>(line.size()), line.data());
  std::fflush(file);  // a failing rank ends with _Exit
}

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t call(std::string_view name, const std::function<void()>& body, cudaError_t planned) {
  static std::recursive_mutex mutex;
  const std::scoped_lock lock(mutex);
  try {
    if (is_planned_failure(name)) {
      invalidate_thread_capture();
      throw cudaError_t{planned};
    }
    body();
    return cudaSuccess;
  } catch (const cudaError_t error) {
    if (error == cudaErrorNotReady) return error;
    log("refuse " + std::string(name) + " " + cudaGetErrorName(error));
    return last_error() = error;
  }
}

}  // namespace cuda_double

cudaError_t cudaPeekAtLastError() { return cuda_double::last_error(); }
cudaError_t cudaGetLastError() { return std::exchange(cuda_double::last_error(), cudaSuccess); }

void cuda_double_lacks(const char* name) {
  std::fprintf(stderr, "the CUDA double does not implement %s\n", name);
  std::abort();
}
