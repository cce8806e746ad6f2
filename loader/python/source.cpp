#include "loader/python/source.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "base/text.h"

namespace lockstep {
namespace {

Field field_from(const nlohmann::json& described) {
  constexpr std::array kTypeNames{"uint8", "int64", "float32", "float64"};
  const auto type =
      std::ranges::find(kTypeNames, described.at("dtype").get<std::string>()) - kTypeNames.begin();
  return {static_cast<Field::Type>(type), described.at("shape"), described.at("name")};
}

}  // namespace

class PythonSource::Samples : public Dataset {
 public:
  // `request` asks for rows of these samples, once it has their ids and epoch.
  Samples(std::shared_ptr<PythonSource> source, nlohmann::json request, const nlohmann::json& described)
      : source_(std::move(source)),
        request_(std::move(request)),
        size_(described.at("size")),
        fingerprint_(described.at("fingerprint")) {
    request_["do"] = "read";
    request_["fields"] = described.at("fields");
    std::ranges::transform(described.at("fields"), std::back_inserter(fields_), field_from);
  }

  std::int64_t size() const override { return size_; }
  std::vector<Field> fields() const override { return fields_; }
  std::string fingerprint() const override { return fingerprint_; }
  std::optional<Batching> batching() const override {
    return Batching{source_->workers_, source_->collates_};
  }
  void read(SampleKey key, std::span<std::byte* const> places) const override {
    read_rows({&key, 1}, places);
  }

  void read_rows(std::span<const SampleKey> keys, std::span<std::byte* const> places) const override {
    nlohmann::json request = request_;
    request["epoch"] = keys.front().epoch;
    for (const SampleKey& key : keys) request["ids"].push_back(key.id);
    DataProcesses::Payload payload;
    for (std::size_t f = 0; f < fields_.size(); ++f)
      payload.wanted.emplace_back(places[f], keys.size() * fields_[f].bytes());
    source_->processes_.ask(request, payload);
  }

 private:
  std::shared_ptr<PythonSource> source_;
  nlohmann::json request_;
  std::int64_t size_;
  std::string fingerprint_;
  std::vector<Field> fields_;
};

PythonSource::PythonSource(const DataProcesses::Options& options, Demand demand)
    : processes_(options), demand_(std::move(demand)), workers_(options.workers) {
  const nlohmann::json parts = processes_.ask({{"do", "list"}});
  splits_ = {parts.at("train"), parts.at("eval")};
  collates_ = parts.at("collate_fn");
  has_metrics_ = parts.at("metrics");
}

PythonSource::Opened PythonSource::open(Split source, Split use) {
  const nlohmann::json request{
      {"do", "describe"},
      {"split", source == Split::kTrain ? "train" : "eval"},
      {"seed", use == Split::kTrain ? nlohmann::json(demand_.seed) : nlohmann::json()},
      {"inputs", demand_.inputs},
      {"own_loss", demand_.own_loss},
      {"classes", demand_.classes}};
  const nlohmann::json described = processes_.ask(request);
  own_target_ = described.at("own_target");
  if (described.contains("warning")) log::warn("{}", described.at("warning").get<std::string>());
  return {std::make_shared<Samples>(shared_from_this(), request, described), described.at("has_target"),
          described.at("origin"), described.at("classes")};
}

std::vector<std::pair<std::string, double>> PythonSource::metrics(
    std::string_view results, const std::function<void()>& while_waiting) {
  const nlohmann::json reply =
      processes_.ask({{"do", "metrics"}, {"bytes", results.size()}, {"own_target", own_target_}},
                     {.given = results, .while_waiting = while_waiting});
  std::vector<std::pair<std::string, double>> values;
  // As text, since JSON has no NaN.
  for (const auto& pair : reply.at("values"))
    values.emplace_back(pair.at(0), parse_number<double>(pair.at(1).get<std::string>()).value_or(NAN));
  return values;
}

}  // namespace lockstep
