#include "launcher/report/run_record.h"

#include <fstream>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "job/run_folder.h"
#include "proto/json.h"
#include "proto/layers.h"
#include "proto/members.h"

namespace lockstep {
namespace {

constexpr double kLargestValue = 1e150;  // This bound keeps a chart's arithmetic from overflowing.

// Integers are counts, and get no curve.
void add_line(nlohmann::json line, int members, RunRecord& run) {
  if (!line.is_object() || !line["step"].is_number_unsigned()) return;
  const int member = line["member"].is_number_unsigned() ? line["member"].get<int>() : 0;
  if (member < 0 || member >= members) return;
  RunRecord::Curves& curves = line["event"] == "train" ? run.training : run.evaluation;
  const std::int64_t step = line["step"];
  for (const auto& [name, value] : line.items()) {
    if (value.is_number_float() && name != "time" && std::abs(value.get<double>()) < kLargestValue)
      curves.try_emplace(name, members).first->second[member][step] = value;
  }
}

}  // namespace

RunRecord::RunRecord(const fs::path& folder) {
  const RunFolder run{folder};
  if (!fs::exists(run.params()))
    throw bad_input("{} has no params.yaml; give the --model_dir of a run that has started", folder.string());
  params = read_text_file(run.params());
  config = read_config(RunFolder{folder}.params());
  const std::string& mode = config.trainer().mode();
  if (mode == "tune" || mode == "continuous_train_and_eval")
    throw bad_input("{} holds several runs; name one, as in {}", folder.string(),
                    (mode == "tune" ? run.arrays() / "*" : folder / "from-step-*").string());

  const int members = member_count(config);
  std::ifstream metrics(run.metrics());
  for (std::string line; std::getline(metrics, line);) add_line(parse_json_or_null(line), members, *this);

  for (int number = 1; const auto text = try_read_file(run.start(number)); ++number) {
    if (!from_json(*text, starts.emplace_back())) starts.pop_back();
  }
  for (const nlohmann::json& name :
       parse_json_or_null(try_read_file(run.latest_export() / "classes.json").value_or("[]"))) {
    if (name.is_string()) class_names.push_back(name);
  }
}

}  // namespace lockstep
