#include <archive.h>
#include <archive_entry.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>
#include <openssl/evp.h>
#include <rapidcheck.h>

#include <array>
#include <atomic>
#include <cstring>
#include <set>

#include "base/error.h"
#include "base/random.h"
#include "loader/download.h"
#include "loader/indexed_source.h"
#include "unit/scratch.h"

namespace lockstep {
namespace {

int any(int low, int high) { return *rc::gen::resize(100, rc::gen::inRange(low, high + 1)); }

// Each sample is its own key.
struct KeyDataset : Dataset {
  explicit KeyDataset(std::int64_t samples) : count(samples) {}
  std::int64_t size() const override { return count; }
  std::vector<Field> fields() const override { return {{Field::Type::kUint8, {sizeof(SampleKey)}}}; }
  std::string fingerprint() const override { return ""; }
  void read(SampleKey key, std::span<std::byte* const> places) const override {
    ++reads;
    if (key.id == damaged) throw BadSample("damaged");
    std::memcpy(places[0], &key, sizeof key);
  }

  std::int64_t count;
  std::int64_t damaged = -1;
  mutable std::atomic<int> reads = 0;
};

std::shared_ptr<void> allocate(std::size_t bytes) { return {std::malloc(bytes), std::free}; }

TEST(Permutation, IsABijection) {
  EXPECT_TRUE(rc::check([] {
    const int size = any(1, 3000);
    const Permutation permutation(size, Random(Purpose::kOrder, {any(0, 1000)}));
    std::set<std::int64_t> seen;
    for (int i = 0; i < size; ++i) seen.insert(permutation(i));
    RC_ASSERT(std::ssize(seen) == size && *seen.begin() == 0 && *seen.rbegin() == size - 1);
  }));
}

TEST(Permutation, SendsEachPositionEverywhereEquallyOften) {
  constexpr int kSize = 7;
  constexpr int kEach = 2000;
  std::array<std::array<int, kSize>, kSize> counts{};
  for (int epoch = 0; epoch < kSize * kEach; ++epoch) {
    const Permutation permutation(kSize, Random(Purpose::kOrder, {1, epoch}));
    for (int i = 0; i < kSize; ++i) ++counts[i][permutation(i)];
  }
  for (const auto& row : counts) {
    for (const int count : row) EXPECT_NEAR(count, kEach, 4 * std::sqrt(kEach));
  }
}

TEST(IndexedSource, RanksTogetherSeeTheOrderWhateverTheThreadsAndDepth) {
  EXPECT_TRUE(rc::check([] {
    const KeyDataset dataset(any(1, 150));
    const SampleOrder order{dataset.size(), any(1, 70), any(0, 9), any(0, 1) == 1, any(0, 1) == 1};
    RC_PRE(order.steps_per_epoch() > 0);
    const int ranks = any(1, 5);
    const std::int64_t batches = any(1, 20);
    Cursor cursor{any(0, 2), any(0, static_cast<int>(order.steps_per_epoch()) - 1) * order.global_batch};
    std::vector<std::unique_ptr<IndexedSource>> loaders(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      loaders[rank] = std::make_unique<IndexedSource>(
          dataset, order,
          IndexedSource::Options{cursor, batches, rank, ranks, any(0, 3), any(1, 4), allocate});
    }
    std::int64_t total = 0;
    for (std::int64_t step = 0; step < batches; ++step, cursor = order.next(cursor)) {
      std::int64_t position = cursor.position;
      for (const auto& loader : loaders) {
        const HostBatch& batch = loader->next();
        for (const SampleKey& key :
             std::span(static_cast<const SampleKey*>(batch.fields[0].get()), batch.size)) {
          RC_ASSERT(key.batch_position == cursor.position);
          RC_ASSERT(key.epoch == cursor.epoch && key.id == order.id_at(cursor.epoch, position++));
        }
      }
      RC_ASSERT(position == std::min(cursor.position + order.global_batch, dataset.size()));
      total += position - cursor.position;
    }
    RC_ASSERT(dataset.reads == total);
  }));
}

TEST(IndexedSource, ReusesABoundedRingAndThrowsAtTheDamagedBatch) {
  KeyDataset dataset(1000);
  dataset.damaged = 505;
  IndexedSource loader(dataset, {1000, 10}, {.batches = 100, .threads = 3, .depth = 2, .allocate = allocate});
  std::set<void*> buffers;
  for (int step = 0; step < 50; ++step) {
    buffers.insert(loader.next().fields[0].get());
    ASSERT_LE(dataset.reads, (step + 3) * 10);
  }
  EXPECT_EQ(buffers.size(), 3U);
  EXPECT_THROW(loader.next(), Error);
}

TEST(IndexedSource, SampleIdsLeaveOutWhatWasSkipped) {
  KeyDataset dataset(6);
  dataset.damaged = 1;
  IndexedSource loader(dataset, {6, 4}, {.batches = 2, .allocate = allocate, .skip_bad_samples = true});
  EXPECT_EQ(loader.next().sample_ids, (std::vector<std::int64_t>{0, 2, 3}));
  EXPECT_EQ(loader.next().sample_ids, (std::vector<std::int64_t>{4, 5}));
}

PublishedSet publish_archive(const fs::path& folder, const std::vector<std::string>& paths) {
  archive* writer = archive_write_new();
  archive_write_add_filter_gzip(writer);
  archive_write_set_format_ustar(writer);
  archive_write_open_filename(writer, (folder / "set.tar.gz").c_str());
  for (const std::string& path : paths) {
    archive_entry* entry = archive_entry_new();
    archive_entry_set_pathname(entry, path.c_str());
    archive_entry_set_filetype(entry, AE_IFREG);
    archive_entry_set_size(entry, std::ssize(path));
    archive_write_header(writer, entry);
    archive_write_data(writer, path.data(), path.size());
    archive_entry_free(entry);
  }
  archive_write_free(writer);
  const std::string bytes = read_file(folder / "set.tar.gz");
  std::array<unsigned char, 16> md5{};
  EVP_Digest(bytes.data(), bytes.size(), md5.data(), nullptr, EVP_md5(), nullptr);
  return {"set",
          "file://" + folder.string(),
          "inner",
          10,
          {{"set.tar.gz", fmt::format("{:02x}", fmt::join(md5, "")), "", {"a.bin", "b.bin"}}}};
}

TEST(Download, UnpacksTheWantedMembersInsideItsFolderOnce) {
  const Scratch scratch;
  const PublishedSet set = publish_archive(scratch.path, {"x/readme", "x/a.bin", "../../b.bin"});
  download(set, scratch.path / "data", [] {});
  EXPECT_EQ(read_file(scratch.path / "data/inner/a.bin"), "x/a.bin");
  EXPECT_EQ(read_file(scratch.path / "data/inner/b.bin"), "../../b.bin");
  EXPECT_FALSE(fs::exists(scratch.path / "data/inner/readme"));
  download(set, scratch.path / "data", [] { FAIL() << "fetched again"; });
}

}  // namespace
}  // namespace lockstep
