#include <algorithm>
#include <cmath>

#include "proto/config.pb.h"
#include "worker/graph/builder.h"
#include "worker/models/models.h"

namespace lockstep {
namespace {

constexpr Init kSmall{Init::Kind::kUniform, 0.1};

// Adds one direction of an nn.LSTM, which outputs half as many features as it takes.
Value lstm(Builder net, Value x, Value sentences, std::int64_t width, const std::string& suffix) {
  const std::int64_t hidden = width / 2;
  const Init init{Init::Kind::kUniform, 1 / std::sqrt(static_cast<double>(hidden))};
  const std::vector weights{net.parameter("weight_ih" + suffix, {4 * hidden, width}, init),
                            net.parameter("weight_hh" + suffix, {4 * hidden, hidden}, init),
                            net.parameter("bias_ih" + suffix, {4 * hidden}, init),
                            net.parameter("bias_hh" + suffix, {4 * hidden}, init)};
  const Value zeros = net.op("aten::new_zeros", {x, std::vector<Size>{1, sentences, hidden}});
  return net.op("aten::lstm.input",
                {x, std::vector{zeros, zeros}, weights, /*has_biases=*/true, /*num_layers=*/1,
                 /*dropout=*/0.0, net.training(), /*bidirectional=*/false, /*batch_first=*/true});
}

// Each sentence is reversed by itself, so that the backward direction starts at its last word and not in the
// padding, whose length depends on the batch.
Value both_ways(Builder net, Value x, Value reversal, std::int64_t width) {
  const auto reversed = [&](Value y, std::int64_t features) {
    return net.op("aten::gather", {y, 1, net.op("aten::expand", {reversal, Shape{-1, -1, features}})});
  };
  const Value sentences = net.op("aten::sym_size.int", {reversal, 0});
  x = net.op("aten::to.dtype", {x, Deferred::kWeightType});
  const Value forward = lstm(net, x, sentences, width, "_l0");
  const Value backward = reversed(lstm(net, reversed(x, width), sentences, width, "_l0_reverse"), width / 2);
  return net.op("aten::cat", {std::vector{forward, backward}, 2});
}

Features embedded(Builder net, Value features, const ModelRequest& request) {
  std::vector<Value> parts;
  std::int64_t total = 0;
  for (const auto& [name, ids] : request.embeddings) {
    const std::int64_t width =
        parts.empty() ? request.config.width() : std::max<std::int64_t>(request.config.width() / 4, 1);
    parts.push_back(net[name].embedding(net.op("aten::select.int", {features, 2, std::ssize(parts)}), ids,
                                        width, kSmall));
    total += width;
  }
  return {net.op("aten::cat", {parts, 2}), total};
}

}  // namespace

Model bilstm(const ModelRequest& request) {
  const TaskConfig& config = request.config;
  const std::int64_t width = config.width();
  if (width % 2 != 0) throw bad_input("--model bilstm needs an even --width, half for each direction");
  return build_network([&](Builder& net) {
    const Features words = embedded(net["embeddings"], net.input(), request);
    const Value reversal = net.input();
    Value x = net.dropout(net["norm"].layer_norm(words.value, words.channels), config.dropout());
    x = net["projection"].linear(x, words.channels, width);
    for (std::int64_t i = 0; i < config.num_layers(); ++i) {
      const Value context =
          both_ways(net["lstms"][std::to_string(i)].in_full_precision(), x, reversal, width);
      x = net.op("aten::add.Tensor", {x, net.dropout(context, config.dropout())});
    }

    std::vector<Value> outputs;
    for (const auto& [name, tags] : request.heads) {
      outputs.push_back(net["heads"][name].linear(x, width, tags));
      if (!config.use_crf()) continue;
      Builder crf = net["crfs"][name];
      outputs.insert(outputs.end(),
                     {crf.parameter("transitions", {tags, tags}, kSmall),
                      crf.parameter("start", {tags}, kSmall), crf.parameter("end", {tags}, kSmall)});
    }
    return outputs;
  });
}

}  // namespace lockstep
