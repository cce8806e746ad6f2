#include "loader/python/source.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/input_file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "loader/sample_order.h"

namespace lockstep {
namespace {

// Each rank in a length-balancing group deals all the group's samples, so a group has only a host's size.
constexpr int kBalancingRanks = 8;
constexpr std::int64_t kFieldAlignment = 64;

Field field_from(const nlohmann::json& described) {
  constexpr std::array kTypeNames{"uint8", "int64", "float32", "float64"};
  const auto type =
      std::ranges::find(kTypeNames, described.at("dtype").get<std::string>()) - kTypeNames.begin();
  return {static_cast<Field::Type>(type), described.at("shape"), described.at("name")};
}

}  // namespace

class PythonSource::Samples : public Dataset {
 public:
  // `request` is the template for reading these samples. Each read adds the ids and the epoch.
  Samples(std::shared_ptr<PythonSource> source, nlohmann::json request, const nlohmann::json& described)
      : source_(std::move(source)),
        request_(std::move(request)),
        size_(described.at("size")),
        fingerprint_(described.at("fingerprint")),
        contents_(described.at("contents")),
        tokens_(described.at("tokens")),
        knows_lengths_(described.at("knows_lengths")),
        is_quick_(described.at("is_quick")),
        looks_even_(described.at("looks_even")) {
    request_["fields"] = described.at("fields");
    request_.update(described.at("traits"));
    std::ranges::transform(described.at("fields"), std::back_inserter(fields_), field_from);
    typical_ = batch_from(described.at("first")).fields;
    if (const std::string table = described.at("table"); !table.empty()) table_ = InputFile(table).map();
  }

  std::int64_t size() const override { return size_; }
  std::vector<Field> fields() const override { return fields_; }
  std::vector<Field> typical_fields() const override { return typical_; }
  bool shapes_vary() const override { return is_ragged(fields_) && !looks_even_; }
  std::string fingerprint() const override { return fingerprint_; }
  void add_contents(Checksum& checksum) const override { checksum.add(contents_); }
  std::optional<Batching> batching() const override {
    if (table_) return std::nullopt;
    return Batching{source_->workers_, source_->collates_ || is_quick_,
                    tokens_ && knows_lengths_ ? kBalancingRanks : 1};
  }
  void read(SampleKey key, std::span<std::byte* const> places) const override {
    if (!table_) return read_rows({&key, 1}, places);
    const char* column = table_->view.data();
    for (std::size_t f = 0; f < fields_.size(); column += size_ * fields_[f++].bytes())
      std::memcpy(places[f], column + (key.id * fields_[f].bytes()), fields_[f].bytes());
  }

  void read_rows(std::span<const SampleKey> keys, std::span<std::byte* const> places) const override {
    const auto wanted = [&](const nlohmann::json& /*reply*/) {
      Spans spans;
      for (std::size_t f = 0; f < fields_.size(); ++f)
        spans.emplace_back(places[f], keys.size() * fields_[f].bytes());
      return spans;
    };
    source_->processes_.ask(request_for("read", keys), {.wanted = wanted});
  }

  std::vector<RaggedBatch> read_ragged(const RaggedRequest& asked) const override {
    nlohmann::json request = request_for("read_ragged", asked.keys);
    request.update({{"slices", asked.slices},
                    {"local", asked.local},
                    {"micro_batches", asked.micro_batches},
                    {"most_rows", asked.most_rows},
                    {"launch_overhead", asked.launch_overhead},
                    {"tokens", tokens_}});
    std::vector<RaggedBatch> batches;
    const auto wanted = [&](const nlohmann::json& reply) {
      for (const nlohmann::json& described : reply.at("micro_batches"))
        batches.push_back(batch_from(described));
      return lay_out(batches, asked.reserve);
    };
    source_->processes_.ask(request, {.wanted = wanted});
    return batches;
  }

 private:
  using Spans = std::vector<std::span<std::byte>>;

  nlohmann::json request_for(const char* action, std::span<const SampleKey> keys) const {
    nlohmann::json request = request_;
    request["do"] = action;
    request["epoch"] = keys.front().epoch;
    for (const SampleKey& key : keys) request["ids"].push_back(key.id);
    return request;
  }

  RaggedBatch batch_from(const nlohmann::json& described) const {
    RaggedBatch batch{described.at("rows"), fields_};
    for (std::size_t f = 0; f < fields_.size(); ++f)
      batch.fields[f].shape = described.at("shapes").at(f).get<Shape>();
    return batch;
  }

  // Reserves one buffer for all batches, and gives each field an aligned place in it.
  static Spans lay_out(std::vector<RaggedBatch>& batches,
                       const std::function<std::byte*(std::size_t)>& reserve) {
    const auto room_for = [](std::size_t bytes) {
      return divide_up(static_cast<std::int64_t>(bytes), kFieldAlignment) * kFieldAlignment;
    };
    std::size_t total = 0;
    for (const RaggedBatch& batch : batches) {
      for (const Field& field : batch.fields) total += room_for(batch.rows.size() * field.bytes());
    }
    std::byte* next = reserve(total);
    Spans spans;
    for (RaggedBatch& batch : batches) {
      for (const Field& field : batch.fields) {
        batch.places.push_back(next);
        next += room_for(spans.emplace_back(next, batch.rows.size() * field.bytes()).size());
      }
    }
    return spans;
  }

  std::shared_ptr<PythonSource> source_;
  nlohmann::json request_;
  std::int64_t size_;
  std::string fingerprint_;
  std::string contents_;
  bool tokens_;
  bool knows_lengths_;  // A rank can tell the lengths of the others' samples without fetching them.
  bool is_quick_;       // A request for a few samples would cost more than fetching them.
  bool looks_even_;
  std::vector<Field> fields_;
  std::vector<Field> typical_;
  // A data process has written small data in columns into this, a field after another, to be read without it.
  std::optional<SharedBytes> table_;
};

PythonSource::PythonSource(const DataProcesses::Options& options, BatchSpec spec)
    : processes_(options), spec_(std::move(spec)), workers_(options.workers) {
  const nlohmann::json parts = processes_.ask({{"do", "parts"}});
  splits_ = {parts.at("train"), parts.at("eval")};
  collates_ = parts.at("collate_fn");
  has_metrics_ = parts.at("metrics");
}

PythonSource::Opened PythonSource::open(Split source, Split use) {
  const nlohmann::json request{
      {"do", "describe"},
      {"split", source == Split::kTrain ? "train" : "eval"},
      {"seed", use == Split::kTrain ? nlohmann::json(spec_.seed) : nlohmann::json()},
      {"inputs", spec_.inputs},
      {"model_loss", spec_.model_loss},
      {"classes", spec_.classes},
      {"ignores", spec_.ignores},
      {"any_target", spec_.any_target},
      {"shapes", spec_.shapes},
      {"may_vary", spec_.may_vary && (use != Split::kTrain || !spec_.one_size_in_training)},
      {"run_folder", spec_.run_folder},
      {"same_samples", spec_.same_samples},
      {"takes_digests", spec_.takes_digests},
      {"probes_shapes", spec_.probes_shapes}};
  const nlohmann::json described = processes_.ask(request);
  original_target_ = described.at("original_target");
  if (described.contains("warning")) log::warn("{}", described.at("warning").get<std::string>());
  return {std::make_shared<Samples>(shared_from_this(), request, described), described.at("has_target"),
          described.at("origin"), described.at("classes")};
}

std::vector<std::pair<std::string, double>> PythonSource::metrics(
    const DataProcesses::Writer& results, const std::function<void()>& while_waiting) {
  const nlohmann::json reply = processes_.ask({{"do", "metrics"}, {"original_target", original_target_}},
                                              {.given = results, .while_waiting = while_waiting});
  std::vector<std::pair<std::string, double>> values;
  // The values come as text, since JSON has no NaN.
  for (const auto& pair : reply.at("values"))
    values.emplace_back(pair.at(0), parse_number<double>(pair.at(1).get<std::string>()).value_or(NAN));
  return values;
}

}  // namespace lockstep
