#pragma once

#include <memory>

#include "worker/tasks/supervised.h"

// These built-in tasks come with their own data and models.
namespace lockstep {

std::unique_ptr<Task> make_causal_language_model(const Context& context);
std::unique_ptr<Task> make_masked_language_model(const Context& context);
std::unique_ptr<Task> make_gan(const Context& context);
std::unique_ptr<Task> make_shape_classification(const Context& context);
std::unique_ptr<Task> make_part_segmentation(const Context& context);
std::unique_ptr<Task> make_tagger(const Context& context);
std::unique_ptr<Task> make_video_classification(const Context& context);
std::unique_ptr<Task> make_multitask(const Context& context);

}  // namespace lockstep
