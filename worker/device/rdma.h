#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace lockstep {

// Returns what keeps this process from using the host's InfiniBand or RoCE adapters, if any, and the remedy.
// NCCL would silently fall back to TCP, or fail to register its buffers.
std::optional<std::string> rdma_obstacle();
// This overload takes the file system's root and the limit on locked memory.
std::optional<std::string> rdma_obstacle(const std::filesystem::path& root, std::uint64_t lockable_bytes);

// Returns UCX's name for an interface: its RDMA port if it has one, since the interface's name selects TCP.
std::string ucx_device_of(const std::string& interface, const std::filesystem::path& root = "/");

}  // namespace lockstep
