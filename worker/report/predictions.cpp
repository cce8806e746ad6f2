#include "worker/report/predictions.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/safetensors.h"
#include "base/text.h"

namespace lockstep {
namespace {

// These bytes are reserved for the header, which is known only at the end.
constexpr std::uint64_t kHeaderRoom = 512;

}  // namespace

PredictionFile::PredictionFile(const fs::path& path) : file_(path) {
  file_.write(std::string(kHeaderRoom, ' '));
}

void PredictionFile::add(const at::Tensor& rows) {
  const std::optional<Element> type = element_of(rows.scalar_type());
  if (!type) throw bad_input("predictions of type {} can't be stored", c10::toString(rows.scalar_type()));
  type_ = *type;
  const Shape shape = rows.sizes().slice(1).vec();
  if (stretches_.empty() || stretches_.back().shape != shape) stretches_.push_back({shape, 0});
  if (shape.size() != stretches_.front().shape.size())
    throw bad_input("the model's first output changes its dimensions with the batch, to {}", rows.sizes());
  stretches_.back().samples += rows.size(0);
  const at::Tensor packed = rows.contiguous();
  file_.write(bytes_of(packed));
}

void PredictionFile::commit() {
  Shape whole = stretches_.at(0).shape;
  whole.insert(whole.begin(), stretches_[0].samples);
  std::vector<NamedArray> arrays{{"predictions", {type_, whole}}};
  if (stretches_.size() > 1) {
    std::int64_t samples = 0;
    std::int64_t elements = 0;
    for (const auto& [shape, count] : stretches_) {
      for (std::int64_t i = 0; i < count; ++i) file_.write(bytes_of(std::span(shape)));
      samples += count;
      elements += count * count_elements(shape);
    }
    arrays = {{"predictions", {type_, {elements}}},
              {"shapes", {Element::kInt64, {samples, std::ssize(whole) - 1}}}};
  }
  file_.overwrite_start(safetensors_header(arrays, {}, kHeaderRoom));
  file_.commit();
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
