#include "collectives/mpi/stages.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/vectorised.h"
#include "collectives/mpi/host_window.h"
#include "collectives/mpi/shared_region.h"

namespace lockstep {
namespace {

using Kind = Collective::Kind;

constexpr std::size_t kMessageBytes = std::size_t{1} << 20;
// On one host a rank sums a chunk at a time, which with the copies around it stays in a core's own cache.
constexpr std::size_t kChunkBytes = std::size_t{128} << 10;
// A rank sums and hands out a strip at a time, so that the second pass finds it in the first-level cache.
constexpr std::size_t kStripBytes = std::size_t{4} << 10;
constexpr std::size_t kLineElements = 64;

MPI_Datatype mpi_type(DataType type) {
  switch (type) {
    case DataType::kByte: return MPI_UINT8_T;
    case DataType::kInt64: return MPI_INT64_T;
    case DataType::kFloat16:
    case DataType::kBFloat16: return MPI_UINT16_T;
    case DataType::kFloat32: return MPI_FLOAT;
    case DataType::kFloat64: break;
  }
  return MPI_DOUBLE;
}

// Returns elements [begin, begin + count), or as many of them as there are.
Buffer piece_of(Buffer whole, std::size_t begin, std::size_t count) {
  begin = std::min(begin, whole.count);
  return {static_cast<std::byte*>(whole.data) + (begin * size_of(whole.type)),
          std::min(count, whole.count - begin), whole.type};
}

// Returns a stage that makes one non-blocking MPI call, and is done when that call completes.
Stage mpi_stage(std::function<int(MPI_Request*)> issue) {
  return [issue = std::move(issue), request = MPI_REQUEST_NULL]() mutable {
    if (request == MPI_REQUEST_NULL) check_mpi(issue(&request));
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  };
}

template <typename T>
[[gnu::always_inline]] inline void add_as(Buffer sum, const void* term) {
  T* __restrict to = static_cast<T*>(sum.data);
  const T* __restrict from = static_cast<const T*>(term);
  for (std::size_t i = 0; i < sum.count; ++i) to[i] += from[i];
}

LOCKSTEP_VECTORISED void add(Buffer sum, const void* term) {
  switch (sum.type) {
    case DataType::kByte: return add_as<std::uint8_t>(sum, term);
    case DataType::kInt64: return add_as<std::uint64_t>(sum, term);
    case DataType::kFloat16: return add_as<_Float16>(sum, term);
    case DataType::kBFloat16: return add_as<__bf16>(sum, term);
    case DataType::kFloat32: return add_as<float>(sum, term);
    case DataType::kFloat64: return add_as<double>(sum, term);
  }
}

template <DataType kType>
MPI_Op custom_sum() {
  static MPI_Op op = MPI_OP_NULL;
  // NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the signature.
  const auto function = [](void* term, void* sum, int* count, MPI_Datatype* /*type*/) {
    add({sum, static_cast<std::size_t>(*count), kType}, term);
  };
  if (op == MPI_OP_NULL) check_mpi(MPI_Op_create(function, /*commute=*/1, &op));
  return op;
}

// MPI has no 16-bit floats, so they travel as integers, and add() sums them.
MPI_Op mpi_sum(DataType type) {
  if (type == DataType::kFloat16) return custom_sum<DataType::kFloat16>();
  return type == DataType::kBFloat16 ? custom_sum<DataType::kBFloat16>() : MPI_SUM;
}

Stage all_reduce_stage(Buffer piece, MPI_Comm group) {
  return mpi_stage([=](MPI_Request* request) {
    return MPI_Iallreduce(MPI_IN_PLACE, piece.data, static_cast<int>(piece.count), mpi_type(piece.type),
                          mpi_sum(piece.type), group, request);
  });
}

// A pass takes one chunk of the buffer for each lane through the staging buffers. A chunk has one owner, who
// alone adds it up, so all ranks get the same bits.
struct StagingPass {
  HostWindow* window;
  std::uint64_t number;
  Buffer whole;
  std::size_t first;
  std::size_t stride;  // in elements, between the chunks of two lanes
  std::size_t length;

  Buffer chunk(int lane) const { return piece_of(whole, first + (lane * stride), length); }
  std::byte* staged(int owner, int lane) const {
    return window->staging_buffer(owner, number) + (lane * length * size_of(whole.type));
  }
  bool owns_lane() const { return window->rank() < window->lanes(); }

  bool offer(bool local_chunk) const {
    for (int lane = 0; lane < window->lanes(); ++lane) {
      if ((lane == window->rank()) == local_chunk)
        std::memcpy(staged(window->rank(), lane), chunk(lane).data, chunk(lane).bytes());
    }
    window->arrive();
    return true;
  }

  bool sum() const {
    if (!window->all_arrived()) return false;
    for (int other = 0; owns_lane() && other < window->size(); ++other) {
      if (other != window->rank()) add(chunk(window->rank()), staged(other, window->rank()));
    }
    return true;
  }

  bool collect() const {
    if (!window->all_arrived()) return false;
    for (int lane = 0; lane < window->lanes(); ++lane) {
      if (lane != window->rank()) std::memcpy(chunk(lane).data, staged(lane, lane), chunk(lane).bytes());
    }
    return true;
  }
};

void plan_barrier(HostWindow& window, Stages& stages) {
  stages.emplace_back([&window] {
    window.arrive();
    return true;
  });
  stages.emplace_back([&window] { return window.all_arrived(); });
}

void plan_attachment(const std::shared_ptr<SharedRegion>& region, HostWindow& window, std::uint64_t round,
                     Stages& stages) {
  stages.emplace_back([region, &window, round] {
    const SharedRegion::Address local = region->address();
    std::memcpy(window.staging_buffer(window.rank(), round), &local, sizeof local);
    return true;
  });
  plan_barrier(window, stages);
  stages.emplace_back([region, &window, round] {
    std::vector<SharedRegion::Address> addresses(window.size());
    for (int rank = 0; rank < window.size(); ++rank)
      std::memcpy(&addresses[rank], window.staging_buffer(rank, round), sizeof addresses[0]);
    region->attach(addresses, window.rank());
    return true;
  });
}

// Reduces or gathers `local`, which lies in this rank's part. No other rank touches that part of any region.
void exchange_in_place(Kind kind, Buffer local, const SharedRegion& region, const HostWindow& window) {
  const std::size_t step = kind == Kind::kAllReduce ? kStripBytes / size_of(local.type) : local.count;
  for (std::size_t at = 0; at < local.count; at += step) {
    const Buffer strip = piece_of(local, at, step);
    for (int other = 0; kind != Kind::kAllGather && other < window.size(); ++other) {
      if (other != window.rank()) add(strip, region.in_rank(other, strip.data));
    }
    for (int other = 0; kind != Kind::kReduceScatter && other < window.size(); ++other) {
      if (other != window.rank()) std::memcpy(region.in_rank(other, strip.data), strip.data, strip.bytes());
    }
  }
}

}  // namespace

void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(ExitCode::kRankLost, fmt::format("MPI failed: {}", text.data()));
}

void plan_in_place(const Collective& collective, const std::shared_ptr<SharedRegion>& region,
                   HostWindow& window, std::uint64_t& rounds, Stages& stages) {
  if (!std::exchange(region->announced, true)) plan_attachment(region, window, rounds++, stages);
  const Buffer whole = collective.buffer;
  const std::size_t part = (whole.count + window.size() - 1) / window.size();
  const Buffer local = piece_of(whole, window.rank() * part, part);
  const std::size_t most = kMessageBytes / size_of(whole.type);
  plan_barrier(window, stages);
  for (std::size_t at = 0; at < local.count; at += most) {
    stages.emplace_back([collective, local, at, piece = piece_of(local, at, most), region, &window] {
      if (collective.kind != Kind::kAllToAll) {
        exchange_in_place(collective.kind, piece, *region, window);
        return true;
      }
      std::byte* place = static_cast<std::byte*>(collective.received) + (at * size_of(local.type));
      for (int rank = 0; rank < window.size(); ++rank, place += local.bytes())
        std::memcpy(place, region->in_rank(rank, piece.data), piece.bytes());
      return true;
    });
  }
  plan_barrier(window, stages);
}

void plan_with_mpi(const Collective& collective, MPI_Comm group, int rank, int ranks, Stages& stages) {
  const Buffer whole = collective.buffer;
  MPI_Datatype type = mpi_type(whole.type);
  // These two collectives have strided parts, so they can't be cut into pieces.
  if (collective.kind == Kind::kAllGather || collective.kind == Kind::kAllToAll) {
    stages.push_back(mpi_stage([=, each = static_cast<int>(whole.count / ranks)](MPI_Request* request) {
      if (collective.kind == Kind::kAllToAll)
        return MPI_Ialltoall(whole.data, each, type, collective.received, each, type, group, request);
      return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, whole.data, each, type, group, request);
    }));
    return;
  }
  const std::size_t part = collective.kind == Kind::kReduceScatter ? whole.count / ranks : whole.count;
  for (std::size_t at = 0; at < whole.count;) {
    const Buffer piece =
        piece_of(whole, at, std::min(kMessageBytes / size_of(whole.type), part - (at % part)));
    const auto count = static_cast<int>(piece.count);
    const int root = collective.kind == Kind::kBroadcast ? collective.root : static_cast<int>(at / part);
    at += piece.count;
    if (collective.kind == Kind::kAllReduce) {
      stages.push_back(all_reduce_stage(piece, group));
    } else if (collective.kind == Kind::kBroadcast) {
      stages.push_back(mpi_stage(
          [=](MPI_Request* request) { return MPI_Ibcast(piece.data, count, type, root, group, request); }));
    } else {
      stages.push_back(mpi_stage([=](MPI_Request* request) {
        return MPI_Ireduce(rank == root ? MPI_IN_PLACE : piece.data, rank == root ? piece.data : nullptr,
                           count, type, mpi_sum(piece.type), root, group, request);
      }));
    }
  }
}

void plan_with_window(const Collective& collective, HostWindow& window, std::uint64_t& rounds,
                      Stages& stages) {
  const Buffer whole = collective.buffer;
  const std::size_t lanes = window.lanes();
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const std::size_t room = HostWindow::kStagingBytes / lanes;
  const std::size_t most = (window.size() == ranks ? std::min(room, kChunkBytes) : room) /
                           size_of(whole.type) / kLineElements * kLineElements;
  const std::size_t part = (whole.count + lanes - 1) / lanes;
  for (std::size_t at = 0; at < part; at += most) {
    const StagingPass round{&window, rounds++, whole, at, part, std::min(most, part - at)};
    if (collective.kind != Kind::kAllGather) {
      stages.emplace_back([round] { return round.offer(false); });
      stages.emplace_back([round] { return round.sum(); });
    }
    if (window.across_hosts() != MPI_COMM_NULL)
      stages.push_back(all_reduce_stage(round.chunk(window.rank()), window.across_hosts()));
    if (collective.kind != Kind::kReduceScatter) {
      stages.emplace_back([round] { return round.offer(true); });
      stages.emplace_back([round] { return round.collect(); });
    }
  }
}

}  // namespace lockstep
