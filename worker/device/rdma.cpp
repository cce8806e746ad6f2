#include "worker/device/rdma.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include "base/files.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::uint64_t kAmpleLockableBytes = std::uint64_t{1} << 30;

bool has_entries(const std::filesystem::path& folder) {
  std::error_code missing;
  return !std::filesystem::is_empty(folder, missing) && !missing;
}

}  // namespace

std::optional<std::string> rdma_obstacle() {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  return rdma_obstacle("/", limit.rlim_cur);
}

std::optional<std::string> rdma_obstacle(const std::filesystem::path& root, std::uint64_t lockable_bytes) {
  if (!has_entries(root / "sys/class/infiniband")) return std::nullopt;
  if (!has_entries(root / "dev/infiniband"))
    return "/dev/infiniband is missing; give the container its devices";
  if (lockable_bytes >= kAmpleLockableBytes) return std::nullopt;
  return fmt::format("only {} KiB of memory may be locked; set ulimit -l unlimited, or grant IPC_LOCK",
                     lockable_bytes >> 10);
}

std::string ucx_device_of(const std::string& interface, const std::filesystem::path& root) {
  const fs::path about = root / "sys/class/net" / interface;
  if (!has_entries(about / "device/infiniband")) return interface;
  const int port = parse_number<int>(trim(try_read_file(about / "dev_port").value_or(""))).value_or(0);
  return fmt::format("{}:{}", fs::directory_iterator(about / "device/infiniband")->path().filename().string(),
                     port + 1);
}

}  // namespace lockstep
