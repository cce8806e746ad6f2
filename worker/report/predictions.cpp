#include "worker/report/predictions.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/safetensors.h"
#include "base/text.h"

namespace lockstep {

void PredictionFile::add(const at::Tensor& rows) {
  const std::optional<Element> type = element_of(rows.scalar_type());
  Shape shape = rows.sizes().vec();
  shape[0] = samples_;
  if (!type) throw bad_input("predictions of type {} can't be stored", c10::toString(rows.scalar_type()));
  if (!shape_) file_.write(safetensors_header({{"predictions", {*type, shape_.emplace(shape)}}}));
  if (shape != shape_)
    throw bad_input("the model's first output changes its shape with the batch, to {}", rows.sizes());
  const at::Tensor packed = rows.contiguous();
  file_.write(bytes_of(packed));
}

PredictionTable::PredictionTable(const fs::path& path, std::vector<std::string> class_names, bool multi_label)
    : file_(path), class_names_(std::move(class_names)), multi_label_(multi_label) {
  file_.write("file,class,probability\n");
}

void PredictionTable::add(const std::vector<std::string>& files, const at::Tensor& probabilities) {
  const at::Tensor packed = probabilities.to(at::kDouble).contiguous();
  const auto classes = static_cast<std::size_t>(packed.size(1));
  std::string text;
  for (std::size_t sample = 0; sample < files.size(); ++sample) {
    const std::span row(packed.const_data_ptr<double>() + (sample * classes), classes);
    const std::size_t likeliest = std::ranges::max_element(row) - row.begin();
    std::vector<std::string> names;
    std::vector<double> chances;
    for (std::size_t number = 0; number < classes; ++number) {
      if (multi_label_ ? row[number] <= 0.5 : number != likeliest) continue;
      names.push_back(number < class_names_.size() ? class_names_[number] : std::to_string(number));
      chances.push_back(row[number]);
    }
    text += fmt::format("{},{},{:.6g}\n", csv_cell(files[sample]),
                        csv_cell(fmt::format("{}", fmt::join(names, "|"))), fmt::join(chances, "|"));
  }
  file_.write(text);
}

}  // namespace lockstep
