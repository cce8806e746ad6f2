#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "proto/config.pb.h"
#include "worker/graph/builder.h"
#include "worker/models/models.h"

// Tensors are [N, C, frames, height, width]. Each level halves the sides and doubles the channels.
namespace lockstep {
namespace {

constexpr std::int64_t kLevels = 4;
constexpr std::int64_t kMaxDilation = 64;

struct Block {
  std::int64_t level;
  std::vector<std::string> inputs;
  std::int64_t dilation;
};

// Levels maps "rgb", "motion" and each block's number to its level.
using Levels = std::map<std::string, std::int64_t>;

Block parse_block(const std::string& text, const Levels& earlier) {
  const auto parts = split(text, ":");
  if (parts.size() != 2 && parts.size() != 3)
    throw bad_input("--blocks: expected LEVEL:INPUT+INPUT[:DILATION], not '{}'", text);
  const Block block{parse_number<std::int64_t>(parts[0]).value_or(0), split(to_lower(parts[1]), "+"),
                    parts.size() == 3 ? parse_number<std::int64_t>(parts[2]).value_or(0) : 1};
  if (block.level < 1 || block.level > kLevels || block.dilation < 1 || block.dilation > kMaxDilation ||
      block.inputs.empty())
    throw bad_input("--blocks: '{}' needs a level from 1 to {}, inputs, and a dilation from 1 to {}", text,
                    kLevels, kMaxDilation);
  for (const std::string& input : block.inputs) {
    if (!earlier.contains(input) || earlier.at(input) > block.level ||
        std::ranges::count(block.inputs, input) > 1)
      throw bad_input(
          "--blocks: in '{}', {} must be rgb, motion or an earlier block, of no higher level, and stand once",
          text, input);
  }
  return block;
}

std::vector<Block> parse_blocks(const TaskConfig& config, Levels& levels) {
  std::vector<Block> blocks;
  std::set<std::string> unread;
  for (const std::string& text : config.blocks()) {
    const Block& block = blocks.emplace_back(parse_block(text, levels));
    for (const std::string& input : block.inputs) unread.erase(input);
    levels[std::to_string(blocks.size())] = block.level;
    if (std::ssize(blocks) < config.blocks_size()) unread.insert(std::to_string(blocks.size()));
  }
  if (blocks.empty()) throw bad_input("--blocks: expected at least one");
  if (!unread.empty())
    throw bad_input("--blocks: no block reads block {}, and only the last feeds the head", *unread.begin());
  return blocks;
}

struct Kernel {
  std::int64_t frames = 1;
  std::int64_t side = 1;
  std::int64_t stride = 1;    // spatial stride
  std::int64_t dilation = 1;  // temporal dilation
};

// Adds a convolution and its BatchNorm, named as in an nn.Sequential.
Features conv_norm(const Builder& net, Features x, std::int64_t out, Kernel kernel) {
  Builder conv = net["0"];
  const Value weight = conv.parameter("weight", {out, x.channels, kernel.frames, kernel.side, kernel.side},
                                      he_fan_out(out * kernel.frames, kernel.side));
  const Value y =
      conv.op("aten::conv3d", {x.value, weight, /*bias=*/{}, Shape{1, kernel.stride, kernel.stride},
                               Shape{kernel.frames / 2 * kernel.dilation, kernel.side / 2, kernel.side / 2},
                               Shape{kernel.dilation, 1, 1}});
  return {net["1"].batch_norm(y, out), out};
}

Features conv_relu(Builder net, Features x, std::int64_t out, Kernel kernel) {
  return {net.relu_(conv_norm(net, x, out, kernel).value), out};
}

Features halved(Builder net, Features x) {
  return {net.op("aten::max_pool3d", {x.value, Shape{1, 3, 3}, Shape{1, 2, 2}, Shape{0, 1, 1}}), x.channels};
}

Features stem(const Builder& net, Features x, std::int64_t width) {
  x = conv_relu(net["spatial"], x, width, {.side = 7, .stride = 2});
  return halved(net, conv_relu(net["temporal"], x, width, {.frames = 3}));
}

// Returns each frame's difference from the next, which is zero for the last frame.
Value motion_of(Builder net, Value clip) {
  return net.op("aten::diff",
                {clip, 1, 2, /*prepend=*/{}, /*append=*/net.op("aten::slice.Tensor", {clip, 2, -1})});
}

Features bottleneck(Builder net, Features x, std::int64_t frames, std::int64_t dilation) {
  const std::int64_t narrow = std::max<std::int64_t>(x.channels / 4, 1);
  Features y = conv_relu(net["reduce"], x, narrow, {.frames = frames, .dilation = dilation});
  y = conv_norm(net["expand"], conv_relu(net["spatial"], y, narrow, {.side = 3}), x.channels, {});
  return {net.relu_(net.add_(y.value, x.value)), x.channels};
}

// Brings the inputs to the block's level, and sums them, each scaled by the sigmoid of a learned weight.
Features merged(Builder net, const Block& block, const std::map<std::string, Features>& outputs,
                std::int64_t channels) {
  std::optional<Value> sum;
  for (std::int64_t i = 0; const std::string& name : block.inputs) {
    Features x = outputs.at(name);
    if (x.channels < channels) {
      for (std::int64_t reached = x.channels; reached < channels; reached *= 2) x = halved(net, x);
      x = conv_norm(net["adapters"][name], x, channels, {});
    }
    if (block.inputs.size() == 1) return x;
    const Value weights =
        net.op("aten::sigmoid", {net.parameter("connections", {std::ssize(block.inputs)}, {})});
    const Value weighted =
        net.op("aten::mul.Tensor", {x.value, net.op("aten::select.int", {weights, 0, i++})});
    sum = sum ? net.op("aten::add.Tensor", {*sum, weighted}) : weighted;
  }
  return {sum.value_or(Value()), channels};
}

}  // namespace

Model assemblenet(const ModelRequest& request) {
  const TaskConfig& config = request.config;
  if (request.input.size() != 4)
    throw bad_input("--model assemblenet takes clips, but a sample has the shape {}; see --task video",
                    request.input);
  Levels levels{{"rgb", 1}, {"motion", 1}};
  const std::vector<Block> blocks = parse_blocks(config, levels);

  return build_model([&](Builder& net, Value clip) {
    std::map<std::string, Features> outputs;
    Features x{};
    for (int number = 1; const Block& block : blocks) {
      for (const std::string& name : block.inputs) {
        if (outputs.contains(name)) continue;  // A missing input is a stem, which its first reader builds.
        outputs[name] =
            stem(net[name], {name == "rgb" ? clip : motion_of(net, clip), request.input[0]}, config.width());
      }
      const std::string name = std::to_string(number++);
      x = merged(net["blocks"][name], block, outputs, config.width() << (block.level - 1));
      for (std::int64_t i = 0; i < config.num_layers(); ++i)  // (2+1)-D and 2-D layers alternate.
        x = bottleneck(net["blocks"][name]["layers"][std::to_string(i)], x, i % 2 == 0 ? 3 : 1,
                       block.dilation);
      outputs[name] = x;
    }
    const Value pooled = net.op("aten::mean.dim", {x.value, Shape{2, 3, 4}});
    return net["fc"].linear(net.dropout(pooled, config.dropout()), x.channels, request.outputs);
  });
}

}  // namespace lockstep
