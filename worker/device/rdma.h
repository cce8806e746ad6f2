#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace lockstep {

// What keeps this process from the host's InfiniBand or RoCE adapters, with the remedy. NCCL would fall back
// to TCP without a word, or fail to register its buffers. Empty if nothing does, or if there is no adapter.
std::optional<std::string> rdma_obstacle();
// The same, given the file system's root and the limit on locked memory.
std::optional<std::string> rdma_obstacle(const std::filesystem::path& root, std::uint64_t lockable_bytes);

// UCX's name for a network interface: the RDMA port behind it, if there is one, since its own name means TCP.
std::string ucx_device_of(const std::string& interface, const std::filesystem::path& root = "/");

}  // namespace lockstep
