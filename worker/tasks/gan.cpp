#include <ATen/ops/empty.h>
#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "base/random.h"
#include "worker/step/graph_learner.h"
#include "worker/tasks/input.h"
#include "worker/tasks/measures.h"
#include "worker/tasks/tasks.h"

namespace lockstep {
namespace {

constexpr std::int64_t kGridSide = 8;
constexpr std::int64_t kGridEpoch = -1;  // This epoch seeds the grid's noise, which no sample gets.

void draw_noise(std::int64_t seed, SampleKey key, std::span<float> noise) {
  Random random(Purpose::kNoise, {seed, key.epoch, key.id});
  std::ranges::generate(noise, [&] { return random.normal(); });
}

// WithNoise puts the generator's input before each image's fields.
class WithNoise : public Dataset {
 public:
  WithNoise(const Dataset& images, std::int64_t seed, std::int64_t size)
      : images_(images), seed_(seed), size_(size) {}

  std::int64_t size() const override { return images_.size(); }
  std::string fingerprint() const override { return images_.fingerprint(); }
  void add_contents(Checksum& checksum) const override { images_.add_contents(checksum); }
  bool decodes() const override { return images_.decodes(); }
  std::vector<Field> fields() const override {
    std::vector<Field> fields = images_.fields();
    fields.insert(fields.begin(), {Field::Type::kFloat32, {size_, 1, 1}, "noise"});
    return fields;
  }
  void read(SampleKey key, std::span<std::byte* const> places) const override {
    draw_noise(seed_, key, {reinterpret_cast<float*>(places[0]), static_cast<std::size_t>(size_)});
    images_.read(key, places.subspan(1));
  }

 private:
  const Dataset& images_;
  std::int64_t seed_;
  std::int64_t size_;
};

// These two return the summed binary cross-entropy of the discriminator's logits.
at::Tensor loss_if_real(const Tensors& logits) { return at::log_sigmoid(upcast(logits[0])).sum().neg(); }
at::Tensor loss_if_fake(const Tensors& logits) { return loss_if_real({logits[0].neg()}); }

// Each member's generator feeds its own discriminator.
Tensors per_member(const std::vector<Tensors>& generated) {
  Tensors images;
  for (const Tensors& outputs : generated) images.push_back(outputs[0]);
  return {images.size() == 1 ? images[0].unsqueeze(0) : at::stack(images)};
}

// Each model ignores the other's patterns, so a pattern for neither would go unnoticed.
void check_patterns(const Config& config) {
  std::vector lists{&config.task().freeze(), &config.trainer().no_decay(), &config.runtime().unfused()};
  for (const ParamGroup& group : config.trainer().param_groups()) lists.push_back(&group.match());
  for (const auto* patterns : lists) {
    for (const std::string& pattern : *patterns) {
      if (!pattern.starts_with('*') && !pattern.starts_with("generator") &&
          !pattern.starts_with("discriminator"))
        throw bad_input("the pattern '{}' must begin with generator, discriminator or *", pattern);
    }
  }
}

Picture grid_of(const at::Tensor& images) {
  const at::Tensor pixels =
      upcast(images).add(1).mul(127.5).round().nan_to_num().clamp(0, 255).to(at::kCPU, at::kByte);
  const at::Tensor grid = pixels.unflatten(0, {kGridSide, kGridSide}).permute({0, 3, 1, 4, 2}).contiguous();
  const auto side = static_cast<int>(kGridSide * images.size(2));
  const std::string_view bytes = bytes_of(grid);
  return {{side, side, static_cast<int>(images.size(1))}, {bytes.begin(), bytes.end()}};
}

class Gan : public Task {
 public:
  explicit Gan(const Context& context)
      : context_(context),
        input_(context, TargetUse::kAsStored, open_pictures),
        discriminator_(network("discriminator"), learner_setup(context), "discriminator."),
        generator_(network("generator"), learner_setup(context), "generator.") {
    const TaskConfig& task = context.config.task();
    check_patterns(context.config);
    const auto is_half = [](double value) { return value == 0.5; };
    if (!std::ranges::all_of(task.mean(), is_half) || !std::ranges::all_of(task.stddev(), is_half))
      throw bad_input("the generator makes pixels from -1 to 1, so --mean and --stddev must be 0.5");
    for (const auto& [split, images] : input_.datasets())
      datasets_.try_emplace(split, *images, context.config.trainer().seed(), task.latent_size());
  }

  const Dataset& dataset(Split split) const override { return datasets_.at(split); }
  std::vector<Learner*> learners() override { return {&discriminator_, &generator_}; }
  bool is_thread_safe() const override { return true; }

  // Real and generated images go through the discriminator apart, so each gets its own batch statistics.
  void train(Step& step) override {
    const auto count = static_cast<double>(step.global_size());
    step.update(discriminator_, [&](const Batch& batch, int chunk) {
      const Tensors fakes = per_member(generator_.forward_frozen(chunk, noise_of(batch)));
      const auto on_real = discriminator_.train(chunk, images_of(batch, Split::kTrain));
      const auto on_fake = discriminator_.train(chunk, fakes, Feed::kPerMember);
      std::vector<LossTerms> losses(on_real.size());
      for (std::size_t i = 0; i < losses.size(); ++i)
        losses[i] = {{loss_if_real(on_real[i]), count}, {loss_if_fake(on_fake[i]), count}};
      return losses;
    });
    step.update(generator_, [&](const Batch& batch, int chunk) {
      const Tensors fakes = per_member(generator_.train(chunk, noise_of(batch)));
      std::vector<LossTerms> losses;
      for (const Tensors& logits : discriminator_.forward_frozen(chunk, fakes, Feed::kPerMember))
        losses.push_back({{loss_if_real(logits), count}});
      return losses;
    });
  }

  at::Tensor evaluate(const Batch& batch, Split split) override {
    Tensors sums;
    for (int chunk = 0; chunk < discriminator_.store.vmap_chunks(); ++chunk) {
      const Tensors fakes = per_member(generator_.evaluate(chunk, noise_of(batch)));
      const auto on_real = discriminator_.evaluate(chunk, images_of(batch, split));
      const auto on_fake = discriminator_.evaluate(chunk, fakes, Feed::kPerMember);
      for (std::size_t i = 0; i < on_real.size(); ++i) {
        sums.insert(sums.end(), {samples_in(batch), loss_if_real(on_real[i]) + loss_if_fake(on_fake[i]),
                                 loss_if_real(on_fake[i])});
      }
    }
    return joined(sums);
  }
  std::size_t evaluation_sums() const override { return 3; }

  Evaluation summarise(std::span<const double> sums) const override {
    Evaluation evaluation = evaluation_of_loss(sums[1] + sums[2], sums[0]);
    const double discriminator = sums[1] / sums[0];
    const double generator = sums[2] / sums[0];
    evaluation.metrics.insert(evaluation.metrics.end(), {{"discriminator_loss", discriminator, Goal::kLower},
                                                         {"generator_loss", generator, Goal::kLower}});
    evaluation.summary += fmt::format("  discriminator {:.4f}  generator {:.4f}", discriminator, generator);
    evaluation.rank_by("generator_loss");
    return evaluation;
  }

  std::vector<Example> examples(std::int64_t count) const override { return input_.examples(count); }

  std::vector<Picture> pictures() const override {
    const std::int64_t size = context_.config.task().latent_size();
    const at::Tensor noise = at::empty({kGridSide * kGridSide, size, 1, 1}, at::kFloat);
    for (std::int64_t id = 0; id < noise.size(0); ++id) {
      draw_noise(context_.config.trainer().seed(), {id, kGridEpoch},
                 {noise[id].data_ptr<float>(), static_cast<std::size_t>(size)});
    }
    std::vector<Picture> grids;
    for (int chunk = 0; chunk < generator_.store.vmap_chunks(); ++chunk) {
      for (const Tensors& outputs :
           generator_.evaluate(chunk, as_input(noise.to(context_.rank.device.where()))))
        grids.push_back(grid_of(outputs[0]));
    }
    return grids;
  }

 private:
  Model network(std::string_view part) const {
    if (input_.inputs().size() != 1) throw bad_input("--task dcgan takes images alone");
    return context_.registry.make_model(
        {.config = context_.config.task(), .input = input_.inputs()[0].shape, .part = part}, "dcgan");
  }

  Tensors as_input(const at::Tensor& noise) const { return {noise.to(context_.weight_type())}; }
  Tensors noise_of(const Batch& batch) const { return as_input(batch.field("noise")); }
  Tensors images_of(const Batch& batch, Split split) const {
    return input_
        .prepare({batch.tensors.begin() + 1, batch.tensors.end()}, split,
                 discriminator_.store.channels_last())
        .inputs;
  }

  const Context& context_;
  Input input_;
  std::map<Split, WithNoise> datasets_;
  GraphLearner discriminator_;
  GraphLearner generator_;
};

}  // namespace

std::unique_ptr<Task> make_gan(const Context& context) { return std::make_unique<Gan>(context); }

}  // namespace lockstep
