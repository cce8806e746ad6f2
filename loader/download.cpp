#include "loader/download.h"

#include <archive.h>
#include <archive_entry.h>
#include <curl/curl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::size_t kMaxDownloadBytes = std::size_t{1} << 30;
constexpr long kStallSeconds = 30;
constexpr int kDownloadAttempts = 4;

struct Transfer {
  std::string body;
  const std::function<void()>& on_progress;
};

std::size_t receive(char* data, std::size_t /*size*/, std::size_t count, Transfer* transfer) {
  if (transfer->body.size() + count > kMaxDownloadBytes) return CURL_WRITEFUNC_ERROR;
  transfer->body.append(data, count);
  transfer->on_progress();
  return count;
}

bool may_pass(CURLcode status, CURL* curl) {
  long code = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
  if (status == CURLE_HTTP_RETURNED_ERROR) return code >= 500 || code == 408 || code == 429;
  return std::ranges::count(
             std::array{CURLE_COULDNT_RESOLVE_HOST, CURLE_COULDNT_CONNECT, CURLE_OPERATION_TIMEDOUT,
                        CURLE_PARTIAL_FILE, CURLE_GOT_NOTHING, CURLE_SEND_ERROR, CURLE_RECV_ERROR,
                        CURLE_SSL_CONNECT_ERROR, CURLE_HTTP2_STREAM},
             status) > 0;
}

std::string fetch(const std::string& url, const std::function<void()>& on_progress) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl(curl_easy_init(), curl_easy_cleanup);
  Transfer transfer{{}, on_progress};
  std::array<char, CURL_ERROR_SIZE> reason{};
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_PROTOCOLS_STR, "http,https,file");
  curl_easy_setopt(curl.get(), CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_CONNECTTIMEOUT, kStallSeconds);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_LIMIT, 100L);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  curl_easy_setopt(curl.get(), CURLOPT_ERRORBUFFER, reason.data());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &transfer);
  // The curl program reads these variables, but libcurl does not.
  for (const auto& [variable, option] : {std::pair("SSL_CERT_DIR", CURLOPT_CAPATH),
                                         {"SSL_CERT_FILE", CURLOPT_CAINFO},
                                         {"CURL_CA_BUNDLE", CURLOPT_CAINFO}}) {
    if (const auto path = environment_value(variable)) curl_easy_setopt(curl.get(), option, path->c_str());
  }
  for (int attempt = 1;; ++attempt) {
    transfer.body.clear();
    const CURLcode status = curl_easy_perform(curl.get());
    if (status == CURLE_OK) return std::move(transfer.body);
    const std::string problem = fmt::format("cannot download {}: {}", url,
                                            reason[0] != 0 ? reason.data() : curl_easy_strerror(status));
    if (attempt == kDownloadAttempts || !may_pass(status, curl.get())) throw bad_input("{}", problem);
    log::warn("{}; trying again", problem);
    on_progress();
    std::this_thread::sleep_for(std::chrono::milliseconds(250 << attempt));
  }
}

std::string md5_of(std::string_view bytes) {
  std::array<unsigned char, 16> digest{};
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_md5(), nullptr) != 1) {
    throw failure("this OpenSSL does not offer MD5, which the publishers' checksums use");
  }
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

auto open_gzip(std::string_view bytes, int format) {
  std::unique_ptr<archive, decltype(&archive_read_free)> reader(archive_read_new(), archive_read_free);
  archive_read_support_filter_gzip(reader.get());
  archive_read_support_format_by_code(reader.get(), format);
  archive_read_open_memory(reader.get(), bytes.data(), bytes.size());
  return reader;
}

// Returns as much of `bytes` as can be decompressed.
std::string gunzip(std::string_view bytes) {
  const auto reader = open_gzip(bytes, ARCHIVE_FORMAT_RAW);
  std::string content;
  archive_entry* entry = nullptr;
  if (archive_read_next_header(reader.get(), &entry) != ARCHIVE_OK) return content;
  std::string piece(std::size_t{1} << 20, '\0');
  while (content.size() < kMaxDownloadBytes) {
    const la_ssize_t count = archive_read_data(reader.get(), piece.data(), piece.size());
    if (count <= 0) break;
    content.append(piece, 0, count);
  }
  return content;
}

// Members are matched by base name and written under it, so no path in the archive is followed.
void unpack(std::string_view bytes, const PublishedSet::File& file, const fs::path& folder) {
  const auto reader = open_gzip(bytes, ARCHIVE_FORMAT_TAR);
  std::vector<std::string> missing = file.members;
  for (archive_entry* entry = nullptr; archive_read_next_header(reader.get(), &entry) == ARCHIVE_OK;) {
    const std::string name = fs::path(archive_entry_pathname(entry)).filename().string();
    if (std::ranges::count(missing, name) == 0) continue;
    std::string content(archive_entry_size(entry), '\0');
    if (archive_read_data(reader.get(), content.data(), content.size()) != std::ssize(content)) break;
    write_atomically(folder / name, content);
    std::erase(missing, name);
  }
  if (!missing.empty()) throw bad_input("cannot unpack {} from {}", missing.front(), file.name);
}

bool is_present(const PublishedSet::File& file, const fs::path& folder) {
  if (file.members.empty())
    return fs::exists(folder / file.name) || fs::exists(folder / fs::path(file.name).stem());
  return std::ranges::all_of(file.members,
                             [&](const std::string& name) { return fs::exists(folder / name); });
}

bool is_complete(const PublishedSet& set, const fs::path& folder) {
  return std::ranges::all_of(set.files,
                             [&](const PublishedSet::File& file) { return is_present(file, folder); });
}

}  // namespace

std::span<const PublishedSet> published_sets() {
  static const std::vector<PublishedSet> kSets{
      {"mnist",
       "https://ossci-datasets.s3.amazonaws.com/mnist",
       "MNIST/raw",
       10,
       {{"train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432",
         "a25bea736e30d166cdddb491f175f624"},
        {"t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c", "27ae3e4e09519cfbb04c329615203637"},
        {"t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3", "2646ac647ad5339dbf082846283269ea"},
        {"train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873",
         "6bbc9ace898e44ae57da46a324031adb"}}},
      {"fashion_mnist",
       "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
       "FashionMNIST/raw",
       10,
       {{"train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe",
         "9018921c3c673c538a1fc5bad174d6f9"},
        {"t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310", "15d484375f8d13e6eb1aabb0c3f46965"},
        {"t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79", "8181f5470baa50b63fa0f6fddb340f0a"},
        {"train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
         "f4a8712d7a061bf5bd6d2ca38dc4d50a"}}},
      {"cifar10",
       "https://www.cs.toronto.edu/~kriz",
       "cifar-10-batches-bin",
       10,
       {{"cifar-10-binary.tar.gz",
         "c32a1d4ab5d03f1284b67883e8d87530",
         "",
         {"data_batch_1.bin", "data_batch_2.bin", "data_batch_3.bin", "data_batch_4.bin", "data_batch_5.bin",
          "test_batch.bin"}}}},
      {"cifar100",
       "https://www.cs.toronto.edu/~kriz",
       "cifar-100-binary",
       100,
       {{"cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8", "", {"train.bin", "test.bin"}}}},
  };
  return kSets;
}

void download(const PublishedSet& set, const fs::path& folder, const std::function<void()>& on_progress) {
  // This check comes before the lock, so that a complete folder may be read-only.
  if (is_complete(set, folder) || is_complete(set, folder / set.subfolder)) return;
  // Each set gets a subfolder, because sets that share a folder may have the same file names.
  const fs::path target = folder / set.subfolder;
  make_folder(target);
  const Descriptor turn = wait_for_lock(target / ".download.lock", on_progress);
  for (const PublishedSet::File& file : set.files) {
    if (is_present(file, target)) continue;
    const std::string url = fmt::format("{}{}{}", set.url, set.url.ends_with('/') ? "" : "/", file.name);
    log::info("downloading {}", url);
    const std::string bytes = fetch(url, on_progress);
    if (const std::string md5 = md5_of(bytes); md5 != file.md5 && md5_of(gunzip(bytes)) != file.content_md5) {
      throw bad_input("{} has the checksum {}, not the published {}; nothing of it was kept", url, md5,
                      file.md5);
    }
    file.members.empty() ? write_atomically(target / file.name, bytes) : unpack(bytes, file, target);
  }
}

}  // namespace lockstep
