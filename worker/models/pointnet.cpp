#include "proto/config.pb.h"
#include "worker/graph/builder.h"
#include "worker/models/models.h"

// Points are rows, [N x P, C], so that a layer for every point is one matrix product.
namespace lockstep {
namespace {

constexpr std::int64_t kLocal = 64;
constexpr std::int64_t kGlobal = 1024;

// Adds the layers fc<number> and bn<number>.
Features dense(const Builder& net, int number, Features x, std::int64_t out, double dropout = 0) {
  Builder layer = net[fmt::format("fc{}", number)];
  return {net[fmt::format("bn{}", number)].batch_norm(
              layer.dropout(layer.linear(x.value, x.channels, out), dropout), out),
          out};
}

Features relu(Builder net, Features x) { return {net.op("aten::relu", {x.value}), x.channels}; }

Value as_rows(Builder net, Value clouds) { return net.op("aten::flatten.using_ints", {clouds, 0, 1}); }

struct PointNet {
  std::int64_t points;
  Value shapes;  // batch size N

  PointNet(Builder net, Value clouds, const ModelRequest& request)
      : points(request.input[0]), shapes(net.op("aten::sym_size.int", {clouds, 0})) {}

  Value as_clouds(Builder net, Value rows) const {
    return net.op("aten::unflatten.int", {rows, 0, std::vector<Size>{shapes, points}});
  }

  Features pooled(Builder net, Features x) const {
    return {net.op("aten::max.dim", {as_clouds(net, x.value), 1}), x.channels};
  }

  // Returns a matrix for each point cloud, [N, C, C], that starts out near the identity.
  Value transform(Builder net, Features x) const {
    const std::int64_t side = x.channels;
    int number = 0;
    for (const std::int64_t out : {kLocal, 2 * kLocal, kGlobal}) x = relu(net, dense(net, ++number, x, out));
    x = pooled(net, x);
    for (const std::int64_t out : {kGlobal / 2, kGlobal / 4}) x = relu(net, dense(net, ++number, x, out));
    std::vector<double> identity(side * side);
    for (std::int64_t i = 0; i < side; ++i) identity[i * (side + 1)] = 1;
    const Value change = net.op("aten::unflatten.int",
                                {net["fc6"].linear(x.value, x.channels, side * side), 1, Shape{side, side}});
    return net.op("aten::add.Tensor",
                  {change, net.constant("identity", array_of(Element::kFloat64, identity, {side}))});
  }

  Features aligned(Builder net, Features x, Value matrices) const {
    return {as_rows(net, net.op("aten::bmm", {as_clouds(net, x.value), matrices})), x.channels};
  }

  struct Trunk {
    Features local;
    Features global;
    std::optional<Value> feature_transform;

    std::vector<Value> outputs(Value logits) const {
      return feature_transform ? std::vector{logits, *feature_transform} : std::vector{logits};
    }
  };

  Trunk trunk(const Builder& net, Value clouds, bool align_features) const {
    Features x{as_rows(net, clouds), 3};
    x = relu(net, dense(net, 1, aligned(net, x, transform(net["stn"], x)), kLocal));
    std::optional<Value> matrices;
    if (align_features) x = aligned(net, x, matrices.emplace(transform(net["fstn"], x)));
    return {x, pooled(net, dense(net, 3, relu(net, dense(net, 2, x, 2 * kLocal)), kGlobal)), matrices};
  }
};

}  // namespace

Model pointnet_classifier(const ModelRequest& request) {
  return build_network([&](Builder& net) {
    const Value clouds = net.input();
    const auto trunk =
        PointNet(net, clouds, request).trunk(net["feat"], clouds, request.config.feature_transform());
    Features x = relu(net, dense(net, 1, trunk.global, kGlobal / 2));
    x = relu(net, dense(net, 2, x, kGlobal / 4, request.config.dropout()));
    return trunk.outputs(net["fc3"].linear(x.value, x.channels, request.outputs));
  });
}

Model pointnet_segmenter(const ModelRequest& request) {
  return build_network([&](Builder& net) {
    const Value clouds = net.input();
    const PointNet pointnet(net, clouds, request);
    const auto trunk = pointnet.trunk(net["feat"], clouds, request.config.feature_transform());
    const Value for_each_point = net.op(
        "aten::expand", {net.op("aten::unsqueeze", {trunk.global.value, 1}), Shape{-1, pointnet.points, -1}});
    const Value both =
        net.op("aten::cat", {std::vector{for_each_point, pointnet.as_clouds(net, trunk.local.value)}, 2});
    Features x{as_rows(net, both), kGlobal + kLocal};
    for (int number = 1; number <= 3; ++number) x = relu(net, dense(net, number, x, kGlobal >> number));
    return trunk.outputs(pointnet.as_clouds(net, net["fc4"].linear(x.value, x.channels, request.outputs)));
  });
}

}  // namespace lockstep
