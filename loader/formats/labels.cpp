#include "loader/formats/labels.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "base/unicode.h"

namespace lockstep {
namespace {

using Texts = std::vector<std::string>;
using LabelKind = ReadOptions::LabelKind;

// Spreadsheets, R and pandas write these for a missing value.
constexpr auto kMissingMarks =
    std::to_array<std::string_view>({"na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-", "-1"});
constexpr std::int64_t kFewClasses = 16;  // Up to this count, gaps in the numbers cost and prove nothing.
constexpr std::int64_t kManyNumbers = 50;
constexpr std::int64_t kManyNames = 20;

std::optional<double> finite_number(const std::string& text) {
  const auto number = parse_number<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

bool is_number(const std::string& text) { return finite_number(text).has_value(); }
bool is_fraction(const std::string& text) { return std::fmod(finite_number(text).value_or(0), 1) != 0; }

// Returns -1 for a label that is not a class number.
std::int32_t class_number(const std::string& text) {
  const double number = finite_number(text).value_or(-1);
  return is_fraction(text) || number < 0 || number >= kMaxClasses ? -1 : static_cast<std::int32_t>(number);
}
bool is_class_number(const std::string& text) { return class_number(text) >= 0; }

std::int64_t count_of_numbered(const Texts& texts) {
  return class_number(std::ranges::max(texts, {}, class_number)) + 1;
}

// Invalid text is returned unchanged, since a folder's name need not be UTF-8.
std::string normalised(const std::string& text, std::string (*form)(std::string_view) = composed) {
  try {
    return form(text);
  } catch (const Error&) {
    return text;
  }
}

class LabelReader {
 public:
  LabelReader(const Labels& labels, const DataRequest& request)
      : labels_(labels),
        request_(request),
        read_options_(request.read_options),
        folders_(labels.from() == Labels::From::kFolderNames) {
    read_options_.mark_used("label_kind skip_labels");
    std::ranges::remove_copy_if(labels.texts(), std::back_inserter(texts_),
                                [this](const std::string& text) { return is_skipped(text); });
    if (texts_.empty()) throw bad_input("--skip_labels leaves no sample of {}", labels.source());
  }

  Targets targets() const {
    Targets targets = takes_values()
                          ? as_values()
                          : as_classes(request_.split == Split::kTrain ? find_classes() : given_classes());
    std::vector<bool> skipped;
    for (const std::string& text : labels_.texts()) skipped.push_back(is_skipped(text));
    for (std::int64_t id = 0; id < std::ssize(labels_.places()); ++id) {
      if (skipped[labels_.places()[id]]) targets.unlabelled.push_back(id);
    }
    return targets;
  }

 private:
  bool is_skipped(const std::string& text) const {
    return std::ranges::any_of(read_options_.skip_labels, [&](const std::string& mark) {
      return to_lower(composed(mark)) == to_lower(text) ||
             (is_number(mark) && finite_number(mark) == finite_number(text));
    });
  }

  // Describes the first sample with this label, as in "train.csv: sample 7 has label -1".
  std::string first_with(const std::string& text) const {
    const auto place = std::ranges::find(labels_.texts(), text) - labels_.texts().begin();
    return fmt::format("{}: sample {} has label {}", labels_.source(),
                       std::ranges::find(labels_.places(), place) - labels_.places().begin(), text);
  }

  template <typename T>
  std::vector<T> by_sample(const std::function<T(const std::string&)>& meaning) const {
    std::vector<T> meanings;
    for (const std::string& text : labels_.texts()) meanings.push_back(is_skipped(text) ? 0 : meaning(text));
    std::vector<T> values(labels_.places().size());
    std::ranges::transform(labels_.places(), values.begin(),
                           [&](std::int32_t place) { return meanings[place]; });
    return values;
  }

  // Returns whether the model gets the numbers as they are written.
  bool takes_values() const {
    if (request_.targets == TargetUse::kClasses || read_options_.label_kind == LabelKind::kNames)
      return false;
    if (read_options_.label_kind == LabelKind::kNumbers) return true;
    const bool numbers = std::ranges::all_of(texts_, is_number);
    const auto& known = request_.known ? request_.known : read_options_.summary->classes;
    const bool named_in_training = request_.split == Split::kEval && known && !known->names.empty();
    if (!folders_) return request_.targets == TargetUse::kNumbers || (numbers && !named_in_training);

    const bool is_ambiguous =
        request_.targets == TargetUse::kNumbers || (numbers && request_.model.real_target);
    std::int32_t place = 0;
    const bool alike =
        std::ranges::all_of(texts_, [&](const std::string& text) { return class_number(text) == place++; });
    if (is_ambiguous && !alike && request_.split == Split::kTrain) {
      read_options_.ambiguous(
          bad_input("{}: the model takes values, but the labels are the folders {}; --label_kind numbers "
                    "gives it their "
                    "names, and --label_kind names their places in that order",
                    labels_.source(), some_of(texts_, 4)));
    }
    return false;
  }

  Targets as_values() const {
    for (const std::string& text : texts_) {
      if (!is_number(text))
        throw bad_input("{}, which is not a number; --skip_labels leaves such samples out", first_with(text));
    }
    const auto is_small_integer = [](const std::string& text) {
      return !is_fraction(text) && std::abs(finite_number(text).value_or(0)) < kMaxClasses;
    };
    // The types go into the data's fingerprint, so changing them would make stored runs see different data.
    const bool real = request_.targets == TargetUse::kNumbers && labels_.from() == Labels::From::kTable;
    if (real || !std::ranges::all_of(texts_, is_small_integer)) {
      return {{kTargetField, array_of(Element::kFloat64, by_sample<double>([](const std::string& text) {
                                        return finite_number(text).value_or(0);
                                      }))}};
    }
    const bool may_be_classes = request_.targets == TargetUse::kAsStored && request_.split == Split::kTrain &&
                                std::ranges::all_of(texts_, is_class_number);
    return class_targets(by_sample<std::int32_t>([](const std::string& text) {
                           return static_cast<std::int32_t>(finite_number(text).value_or(0));
                         }),
                         may_be_classes ? class_count(request_, count_of_numbered(texts_)) : 0);
  }

  Classes find_classes() const {
    Classes classes = classes_found();
    if (read_options_.label_kind != LabelKind::kNames)
      classes.names.empty() ? check_numbers(classes.count) : check_names();
    if (texts_.size() == 1) check_several_classes(labels_.source(), texts_.front(), request_);
    classes.count = class_count(request_, classes.count);
    return classes;
  }

  // Whole numbers are class numbers. Other labels, and folders, are names.
  Classes classes_found() const {
    const bool automatic = read_options_.label_kind == LabelKind::kAuto;
    const bool all_numbers = !folders_ && std::ranges::all_of(texts_, is_number);
    const bool numbered = automatic ? all_numbers && (std::ranges::all_of(texts_, is_class_number) ||
                                                      std::ranges::any_of(texts_, is_fraction))
                                    : read_options_.label_kind == LabelKind::kNumbers;
    if (numbered) {
      for (const std::string& text : texts_) {
        if (!is_class_number(text))
          throw bad_input(
              "{}, which is not a class number; pass --task regression for values, or --label_kind names",
              first_with(text));
      }
      return {count_of_numbered(texts_)};
    }
    Texts names = texts_;
    if (!folders_) std::ranges::sort(names);
    if (!folders_ && !automatic)
      std::ranges::stable_sort(
          names, {}, [](const std::string& text) { return finite_number(text).value_or(INFINITY); });
    return {std::ssize(names), names};
  }

  bool hardly_repeat(std::int64_t least_samples) const {
    const std::int64_t samples = std::ssize(labels_.places());
    return !folders_ && samples >= least_samples && 10 * std::ssize(texts_) > 9 * samples;
  }

  void check_numbers(std::int64_t count) const {
    const bool expected = request_.classes > 0 || request_.model.outputs >= count;
    const bool sparse = count > std::max(kFewClasses, 2 * std::ssize(texts_));
    if (expected || (!sparse && !hardly_repeat(kManyNumbers))) return;
    read_options_.ambiguous(
        bad_input("{}: {} samples have {} different labels up to {}, which may be ids or values; pass "
                  "--label_kind names "
                  "for a class each, --task regression for values, or --num_classes {} for class numbers",
                  labels_.source(), labels_.places().size(), texts_.size(), count - 1, count));
  }

  void check_names() const {
    if (const auto several = label_of_several_classes()) {
      read_options_.ambiguous(
          bad_input("{}, which may be several classes; give each a column of 0 or 1 and name those in "
                    "--label_column, or pass --label_kind names",
                    first_with(*several)));
    }
    if (const auto stray = stray_label()) {
      read_options_.ambiguous(
          bad_input("{}, which may mean that it has none; pass --skip_labels={} to leave such samples out, "
                    "--label_kind names if it is a class, or --task regression for values",
                    first_with(*stray), *stray));
    }
    if (hardly_repeat(kManyNames)) {
      read_options_.ambiguous(
          bad_input("{}: {} samples have {} different labels, such as {}; pass --label_column, or "
                    "--label_kind names if each is a class",
                    labels_.source(), labels_.places().size(), texts_.size(), texts_.front()));
    }
    std::unordered_map<std::string, std::string> spellings;
    for (const std::string& text : texts_) {
      const auto [other, fresh] =
          spellings.try_emplace(normalised(text.substr(0, text.find_last_not_of(".,;") + 1), folded), text);
      if (fresh || last_characters(other->first, 1) == other->first)
        continue;  // Single letters may be different classes in upper and lower case.
      read_options_.ambiguous(
          bad_input("{}: the labels '{}' and '{}' differ only in case, width or punctuation; if they are two "
                    "classes, pass --label_kind names",
                    labels_.source(), other->second, text));
    }
  }

  // Finds a label such as "16 0", or "rust scab" where "rust" and "scab" occur alone or in another order.
  std::optional<std::string> label_of_several_classes() const {
    if (folders_) return std::nullopt;
    const std::set<std::string> all(texts_.begin(), texts_.end());
    std::set<Texts> combinations;
    for (const std::string& text : texts_) {
      Texts parts = split(text, " ,;|");
      std::ranges::sort(parts);
      const auto is_class = [&](const std::string& part) {
        return is_class_number(part) || all.contains(part);
      };
      if (parts.size() > 1 && (std::ranges::all_of(parts, is_class) || !combinations.insert(parts).second))
        return text;
    }
    return std::nullopt;
  }

  // Finds a mark for a missing value, or one of a few labels that keep the rest from being class numbers.
  std::optional<std::string> stray_label() const {
    const auto is_sign = [](const std::string& text) {
      return std::abs(finite_number(text).value_or(0)) == 1;
    };
    if (folders_ || std::ranges::all_of(texts_, is_sign)) return std::nullopt;
    Texts others;
    std::ranges::remove_copy_if(texts_, std::back_inserter(others), is_class_number);
    const bool few = others.size() <= 2 && 2 * others.size() < texts_.size();
    for (const std::string& text : others) {
      if (std::ranges::count(kMissingMarks, to_lower(text)) > 0) return text;
    }
    if (few || std::ranges::all_of(others, is_number)) return others.front();
    return std::nullopt;
  }

  // Returns the classes that evaluation data is numbered by.
  Classes given_classes() const {
    read_options_.mark_used("num_classes");
    const auto& known = request_.known;
    const bool numbers = std::ranges::all_of(texts_, is_class_number);
    if (known && (!known->names.empty() || (numbers && known->count > 0))) return *known;
    Classes classes = training_classes(request_).value_or(Classes{});
    if (classes.count == 0) classes = classes_found();
    if (known && numbers) classes = {std::max(classes.count, count_of_numbered(texts_))};
    classes.count = std::max(classes.count, request_.classes);
    return classes;
  }

  Targets as_classes(const Classes& classes) const {
    if (classes.multi_label)
      throw bad_input("{} has one label for each sample, but the training data has a 0 or 1 for each class",
                      labels_.source());
    std::unordered_map<std::string, std::int32_t> numbers;
    for (const std::string& name : classes.names) numbers.try_emplace(normalised(name), numbers.size());
    const bool numbered = classes.names.empty() || read_options_.label_kind == LabelKind::kNumbers;
    auto labels = by_sample<std::int32_t>([&](const std::string& text) {
      if (numbered && is_class_number(text) && class_number(text) < classes.count) return class_number(text);
      if (const auto found = numbers.find(text); found != numbers.end()) return found->second;
      const std::string where = folders_ ? (fs::path(labels_.source()) / text).string()
                                         : fmt::format("{}: '{}'", labels_.source(), text);
      const char* remedy = !is_class_number(text) ? ", or name other data in --eval_files"
                           : numbered             ? ", or pass --num_classes"
                                                  : ", or pass --label_kind numbers";
      throw bad_input("{} is a class that the training set does not have; leave it out with --skip_labels{}",
                      where, remedy);
    });
    return class_targets(std::move(labels), classes.count, classes.names);
  }

  const Labels& labels_;
  const DataRequest& request_;
  const ReadOptions& read_options_;
  bool folders_;
  Texts texts_;  // Skipped labels are left out.
};

// Converts rows that have a number for each class.
Targets from_indicators(const Column& values, const std::string& source, const DataRequest& request) {
  const std::int64_t classes = count_elements(values.values.shape) / values.size();
  const bool as_rows = request.model.target_size == classes;
  std::vector<std::int32_t> hot(values.size());
  bool one_hot = true;
  bool soft = false;
  std::vector<double> row(classes);
  for (std::int64_t id = 0; id < values.size(); ++id) {
    values.values.read_row(id, row.data());
    const auto ones = std::ranges::count(row, 1);
    soft = soft || ones + std::ranges::count(row, 0) != classes;
    one_hot = one_hot && ones == 1;
    hot[id] = static_cast<std::int32_t>(std::ranges::max_element(row) - row.begin());
  }
  if (values.values.shape.size() != 2 || (soft && !as_rows)) {
    throw bad_input(
        "{}: '{}' has shape {}, but classification takes one class number per sample, or a 0 or 1 for each "
        "class; masks and other targets need --task custom or regression",
        source, values.name, values.values.shape);
  }
  bool multi_label = !one_hot && !soft;
  if (request.split == Split::kEval) {
    const auto known = request.known && request.known->count > 0 ? request.known : training_classes(request);
    if (known && multi_label && !known->multi_label)
      throw bad_input("{}: an evaluation sample has no class or several, but each training sample has one",
                      source);
    multi_label = known ? known->multi_label : multi_label;
  }
  if (!multi_label && !as_rows) return class_targets(std::move(hot), classes);
  return {.column = values, .classes = classes, .multi_label = multi_label};
}

}  // namespace

void Labels::add(const std::string& text, std::int64_t count) {
  auto found = known_.find(text);
  if (found == known_.end()) {
    const auto [usual, fresh] = known_.try_emplace(normalised(text), texts_.size());
    if (fresh) texts_.push_back(usual->first);
    const std::int32_t place = usual->second;  // The value is copied, since a rehash may follow.
    found = known_.try_emplace(text, place).first;
  }
  places_.insert(places_.end(), count, found->second);
}

Targets placeholder_targets(std::int64_t samples, const DataRequest& request) {
  request.read_options.mark_used("num_classes label_kind skip_labels");
  Classes classes = request.known.value_or(Classes{request.classes});
  if (classes.count == 0 && request.targets == TargetUse::kClasses &&
      request.known) {  // A run may have stored no class count.
    DataRequest labelled = request;
    labelled.read_options.predicts = false;
    classes = training_classes(labelled).value_or(classes);
  }
  Targets targets = class_targets(std::vector<std::int32_t>(samples), classes.count, classes.names);
  targets.multi_label = classes.multi_label;
  return targets;
}

Targets to_targets(const Labels& labels, const DataRequest& request) {
  if (request.read_options.predicts) return placeholder_targets(std::ssize(labels.places()), request);
  return LabelReader(labels, request).targets();
}

Targets to_targets(const Column& values, const std::string& source, const DataRequest& request) {
  const bool single = count_elements(values.values.shape) == values.size();
  const bool as_they_are =
      request.read_options.label_kind != LabelKind::kNames && request.read_options.skip_labels.empty();
  if (request.targets != TargetUse::kClasses && (as_they_are || !single)) return {values};
  if (!single) return from_indicators(values, source, request);
  Labels labels(source, Labels::From::kFiles);
  for (std::int64_t id = 0; id < values.size(); ++id) {
    double value = 0;
    values.values.read_row(id, &value);
    labels.add(fmt::format("{}", value));
  }
  return to_targets(labels, request);
}

void check_several_classes(const std::string& source, const std::string& name, const DataRequest& request) {
  if (request.targets != TargetUse::kClasses || request.classes > 1) return;
  request.read_options.ambiguous(bad_input(
      "{} has the one class '{}', so any model would score 100%; if that is meant, pass --num_classes",
      source, name));
}

}  // namespace lockstep
