#include <cmath>

#include "proto/config.pb.h"
#include "worker/graph/builder.h"
#include "worker/models/models.h"

namespace lockstep {
namespace {

constexpr Init kSmallUniform{Init::Kind::kUniform, 0.1};
constexpr Init kSmallNormal{Init::Kind::kNormal, 0.02};

Value attention(Builder net, Value x, const TaskConfig& config, bool causal) {
  const std::int64_t width = config.width();
  const std::int64_t heads = config.num_heads();
  if (width % heads != 0) throw bad_input("--width {} is not a multiple of --num_heads {}", width, heads);
  const Init glorot{Init::Kind::kUniform, std::sqrt(6 / (4 * static_cast<double>(width)))};
  x = net.op("aten::linear", {x, net.parameter("in_proj_weight", {3 * width, width}, glorot),
                              net.parameter("in_proj_bias", {3 * width}, {})});
  x = net.op("aten::unflatten.int", {x, 2, Shape{3, heads, width / heads}});
  const auto parts = net.op("aten::unbind.int", {net.op("aten::permute", {x, Shape{2, 0, 3, 1, 4}})}, 3);
  x = net.op("aten::scaled_dot_product_attention", {parts[0], parts[1], parts[2], /*attn_mask=*/{},
                                                    net.training() ? config.dropout() : 0.0, causal});
  x = net.op("aten::flatten.using_ints", {net.op("aten::transpose.int", {x, 1, 2}), 2});
  return net["out_proj"].linear(x, width, width);
}

// Adds an nn.TransformerEncoderLayer: post-norm with ReLU if `causal`, and pre-norm with GELU for BERT.
Value layer(Builder net, Value x, const TaskConfig& config, bool causal) {
  const std::int64_t width = config.width();
  const auto residual = [&](const char* norm, const auto& branch) {
    const Value change = net.dropout(branch(causal ? x : net[norm].layer_norm(x, width)), config.dropout());
    x = net.op("aten::add.Tensor", {x, change});
    if (causal) x = net[norm].layer_norm(x, width);
  };
  residual("norm1", [&](Value y) { return attention(net["self_attn"], y, config, causal); });
  residual("norm2", [&](Value y) {
    y = net.op(causal ? "aten::relu" : "aten::gelu",
               {net["linear1"].linear(y, width, config.feed_forward_size())});
    return net["linear2"].linear(net.dropout(y, config.dropout()), config.feed_forward_size(), width);
  });
  return x;
}

Value layers(Builder net, Value x, const TaskConfig& config, bool causal) {
  x = net.dropout(x, config.dropout());
  for (std::int64_t i = 0; i < config.num_layers(); ++i)
    x = layer(net["layers"][std::to_string(i)], x, config, causal);
  return x;
}

Array sinusoids(std::int64_t length, std::int64_t width) {
  std::vector<double> table;
  for (std::int64_t place = 0; place < length; ++place) {
    for (std::int64_t i = 0; i < width; ++i) {
      const double angle = static_cast<double>(place) *
                           std::pow(1e-4, static_cast<double>(i - (i % 2)) / static_cast<double>(width));
      table.push_back(i % 2 == 0 ? std::sin(angle) : std::cos(angle));
    }
  }
  return array_of(Element::kFloat64, std::move(table), {width});
}

}  // namespace

Model transformer(const ModelRequest& request) {
  const TaskConfig& config = request.config;
  const std::int64_t width = config.width();
  return build_model([&](Builder& net, Value ids) {
    const Value words = net["embedding"].embedding(ids, request.outputs, width, kSmallUniform);
    const Value x = net.op("aten::add.Tensor",
                           {net.op("aten::mul.Scalar", {words, std::sqrt(static_cast<double>(width))}),
                            net.constant("positions", sinusoids(request.input[0], width))});
    return net["decoder"].linear(layers(net["encoder"], x, config, true), width, request.outputs);
  });
}

Model bert(const ModelRequest& request) {
  const TaskConfig& config = request.config;
  const std::int64_t width = config.width();
  return build_model([&](Builder& net, Value ids) {
    const Value words = net["embedding"].embedding(ids, request.outputs, width, kSmallNormal);
    Value x = net.op("aten::add.Tensor",
                     {words, net["positions"].parameter("weight", {request.input[0], width}, kSmallNormal)});
    x = net["encoder.norm"].layer_norm(layers(net["encoder"], x, config, false), width);
    return net["decoder"].linear(x, width, request.outputs);
  });
}

}  // namespace lockstep
