#include "worker/graph/print.h"

#include <fmt/ranges.h>

#include <array>

namespace lockstep {
namespace {

template <typename T>
std::string joined_texts(const std::vector<T>& items);

template <typename T>
std::string text_of(const T& literal) {
  return fmt::format("{}", literal);
}
std::string text_of(std::monostate /*none*/) { return "None"; }
std::string text_of(const std::string& text) { return fmt::format("{:?}", text); }
std::string text_of(Value value) { return value.index < 0 ? "None" : fmt::format("%{}", value.index); }
std::string text_of(Complex number) { return fmt::format("({}{:+}j)", number.real, number.imaginary); }
std::string text_of(Deferred deferred) {
  return std::array{"default", "device", "dtype", "autocast_dtype"}.at(static_cast<std::size_t>(deferred));
}
template <typename T>
std::string text_of(const std::vector<T>& list) {
  return fmt::format("[{}]", joined_texts(list));
}
template <typename... Kinds>
std::string text_of(const std::variant<Kinds...>& any) {
  return std::visit([](const auto& held) { return text_of(held); }, any);
}

template <typename T>
std::string joined_texts(const std::vector<T>& items) {
  std::vector<std::string> texts;
  texts.reserve(items.size());
  for (const T& item : items) texts.push_back(text_of(item));
  return fmt::format("{}", fmt::join(texts, ", "));
}

}  // namespace

std::string to_text(const Graph& graph) {
  std::string text = fmt::format("{} = inputs\n", joined_texts(graph.inputs));
  for (const auto& [name, value] : graph.tensors) text += fmt::format("{} = {}\n", text_of(value), name);
  for (const Node& node : graph.nodes) {
    text += fmt::format("{} = {}({}){}{}{}{}\n", joined_texts(node.outputs), node.op,
                        joined_texts(node.arguments), node.without_gradient ? " no_grad" : "",
                        node.without_autocast ? " no_autocast" : "", node.module.empty() ? "" : "  # ",
                        node.module);
  }
  return text + fmt::format("return {}\n", joined_texts(graph.outputs));
}

}  // namespace lockstep
