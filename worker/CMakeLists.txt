# The worker's layers, from the bottom up. docs/architecture.md draws them.

lockstep_layer(worker/core USES loader BATCH 8
  SOURCES assets.cpp batch.cpp parallel_for.cpp tensors.cpp)
target_link_libraries(lockstep_core PUBLIC LibTorch::cpu)

lockstep_layer(worker/graph USES core BATCH 7
  SOURCES aliases.cpp arithmetic.cpp builder.cpp executor.cpp graph.cpp loss_terms.cpp operators.cpp
    print.cpp prune.cpp recompute.cpp saved_tensors.cpp structure.cpp uses.cpp excerpt.cpp)

lockstep_layer(worker/kernels USES core BATCH 6
  SOURCES cross_entropy.cpp gradient_buffers.cpp linear.cpp linear_cross_entropy.cpp skinny_linear.cpp
    convolution_node.cpp depthwise.cpp patches.cpp products.cpp winograd.cpp
    attention.cpp elementwise.cpp fused_chain.cpp moments.cpp rotary.cpp formula.cpp tile_program.cpp
  LIBRARIES hwy::hwy OpenMP::OpenMP_CXX)

lockstep_layer(worker/import USES graph BATCH 2 SET_UP
  SOURCES adapt.cpp adapters.cpp import.cpp program.cpp
  LIBRARIES nlohmann_json::nlohmann_json)

lockstep_layer(worker/models USES graph proto BATCH 10 SET_UP
  SOURCES assemblenet.cpp bilstm.cpp dcgan.cpp mobilenet.cpp pointnet.cpp request.cpp resnet.cpp small.cpp
    transformer.cpp)

lockstep_layer(worker/compile USES graph kernels BATCH 8
  SOURCES chains.cpp executable.cpp fuser.cpp fusible.cpp gpu_support.cpp labelled_logits.cpp matcher.cpp
    half_weights.cpp native_attention.cpp native_kernels.cpp native_operators.cpp passes.cpp patterns.cpp segments.cpp
    selected_token.cpp spelled_attention.cpp sync_batch_norm.cpp substitutes/masked.cpp substitutes/pooling.cpp
    substitutes/rnn.cpp vmap/call.cpp vmap/functorch.cpp vmap/rules.cpp vmap/vmap.cpp
    causal_masks.cpp half_activations.cpp
    inductor/block.cpp inductor/cache.cpp inductor/compilers.cpp inductor/cut.cpp
    inductor/library.cpp inductor/warm_up.cpp inductor/request.cpp
  LIBRARIES nlohmann_json::nlohmann_json)

if(LOCKSTEP_CUDA)
  set(cuda_source cuda_device.cpp)
else()
  set(cuda_source no_cuda.cpp)
endif()
lockstep_layer(worker/device USES collectives job kernels BATCH 8 SET_UP
  SOURCES arena.cpp autocast.cpp cores.cpp cpu_device.cpp host_allocator.cpp placement.cpp rdma.cpp
    ${cuda_source}
  LIBRARIES hwloc::hwloc)

lockstep_layer(worker/rank USES device BATCH 10 SET_UP
  SOURCES activity.cpp arrival.cpp differing.cpp endpoint.cpp profiler.cpp readings.cpp requests.cpp rescue.cpp
    resources.cpp survey.cpp warnings.cpp watchdog.cpp
  LIBRARIES nlohmann_json::nlohmann_json OpenSSL::Crypto)

lockstep_layer(worker/data USES graph rank BATCH 10 SET_UP
  SOURCES attention_mask.cpp fake_data.cpp
    feeder.cpp image_pipeline.cpp mixer.cpp open.cpp pictures.cpp
    splits.cpp summary.cpp vocabulary_files.cpp)

lockstep_layer(worker/checkpoint USES rank BATCH 8 SET_UP
  SOURCES exports.cpp frozen_file.cpp sealed_file.cpp state_file.cpp store.cpp tensor_files.cpp watch.cpp
    writer.cpp
  LIBRARIES nlohmann_json::nlohmann_json ZLIB::ZLIB)

lockstep_layer(worker/report USES rank BATCH 8 SET_UP
  SOURCES console.cpp contact_sheet.cpp predictions.cpp ranking.cpp reporter.cpp start_log.cpp tensorboard.cpp
  LIBRARIES Crc32c::crc32c nlohmann_json::nlohmann_json)

lockstep_layer(worker/parallel USES rank BATCH 9
  SOURCES adopted.cpp bucketed_reducer.cpp buckets.cpp frozen.cpp gradient_views.cpp gradients.cpp layout.cpp
    ordered_reducer.cpp parameter_store.cpp step_sums.cpp sum_tree.cpp)

lockstep_layer(worker/optim USES parallel BATCH 9
  SOURCES groups.cpp moving_average.cpp optimizer.cpp state.cpp rules.cpp rules/adadelta.cpp rules/adam.cpp
    rules/lamb.cpp rules/lion.cpp rules/muon.cpp rules/rmsprop.cpp rules/sgd.cpp schedule.cpp
    schedules/basic.cpp schedules/inverse_sqrt.cpp schedules/linear.cpp schedules/one_cycle.cpp
    schedules/plateau.cpp schedules/wsd.cpp)

lockstep_layer(worker/step USES compile data optim BATCH 8
  SOURCES device_stepper.cpp eager_step.cpp footprint.cpp graph_learner.cpp learner.cpp
  LIBRARIES nlohmann_json::nlohmann_json)

lockstep_layer(worker/tasks USES models step BATCH 10 SET_UP
  SOURCES causality.cpp classification.cpp context.cpp crf.cpp custom.cpp gan.cpp input.cpp input_python.cpp
    input_summary.cpp language_model.cpp
    measures.cpp model_task.cpp multitask.cpp one_model_task.cpp model_loss.cpp points.cpp registry.cpp
    regression.cpp settings.cpp sources.cpp tag_scores.cpp tagger.cpp)

lockstep_layer(worker/train USES checkpoint import report tasks BATCH 8 SET_UP
  SOURCES agreement.cpp best_export.cpp conclusion.cpp divergence.cpp dry_run.cpp evaluation.cpp
    evaluation_batches.cpp export_repair.cpp rescuer.cpp
    first_weights.cpp folder_lock.cpp load_state.cpp loop.cpp micro_batch.cpp
    monitored_metric.cpp plan.cpp platform.cpp provenance.cpp replicated_state.cpp run.cpp saver.cpp
    training.cpp user_metrics.cpp
LIBRARIES nlohmann_json::nlohmann_json)

lockstep_layer(worker/modes USES train BATCH 7 SET_UP
  SOURCES bench_data.cpp continuous_eval.cpp continuous_finetuning.cpp doctor.cpp eval.cpp example.cpp
    predict.cpp session.cpp stored_run.cpp train.cpp tune/brackets.cpp tune/trial.cpp tune/tuner.cpp
  LIBRARIES nlohmann_json::nlohmann_json)

lockstep_layer(worker/trainer USES modes BATCH 8 SET_UP
  SOURCES built_ins.cpp process.cpp trainer.cpp)

# What a program links to have them all.
add_library(lockstep_worker INTERFACE)
target_link_libraries(lockstep_worker INTERFACE lockstep_trainer)

lockstep_program(trainer trainer/main.cpp)
target_link_libraries(trainer PRIVATE lockstep_worker)
add_custom_target(programs DEPENDS trainer)

if(LOCKSTEP_PYTHON)
  lockstep_layer(worker/python USES trainer BATCH 8 SET_UP
    SOURCES data_workers.cpp module_learner.cpp progress.cpp rendezvous.cpp script_rank.cpp script_task.cpp
    LIBRARIES nlohmann_json::nlohmann_json)
  set(python_layer python)

  # The module exports its entry point alone, so that it shares no symbol with another extension.
  Python_add_library(engine MODULE WITH_SOABI python/module.cpp)
  set_target_properties(engine PROPERTIES OUTPUT_NAME _lockstep CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/lockstep")
  target_link_libraries(engine PRIVATE lockstep_python LibTorch::python)
  target_link_options(engine PRIVATE "SHELL:${CMAKE_EXE_LINKER_FLAGS}" "LINKER:--exclude-libs,ALL")
  target_compile_options(engine PRIVATE $<$<CONFIG:Release>:-O1>)
  lockstep_warnings(engine)
  add_dependencies(programs engine)
endif()

# Parsing these is half of most units' build time. The linter does without, so it finds a missing include.
set(torch_headers ATen/TensorOperators.h ATen/core/List.h ATen/core/Tensor.h ATen/core/function_schema.h
  fmt/format.h fmt/ranges.h filesystem future ranges)
lockstep_precompile(LAYERS core graph compile parallel optim step HEADERS ${torch_headers})
lockstep_precompile(LAYERS import device rank data checkpoint report tasks train modes trainer ${python_layer}
  HEADERS ${torch_headers} google/protobuf/generated_message_reflection.h google/protobuf/map_field.h
    google/protobuf/message.h
  LIBRARIES protobuf::libprotobuf)

# Without contraction every instruction set rounds alike; without errno, sqrt vectorises.
lockstep_compile_alone(kernels SOURCES kernels/update_cpu.cpp OPTIONS -O3 -ffp-contract=off -fno-math-errno)
lockstep_compile_alone(kernels SOURCES kernels/few_channels.cpp kernels/lanes.cpp kernels/tiles.cpp OPTIONS -O3)
lockstep_compile_alone(kernels SOURCES kernels/attention_head.cpp kernels/gemm.cpp kernels/softmax.cpp
  kernels/stencil.cpp kernels/sweep.cpp) # they include themselves
# Highway compiles each kernel for SSE2, AVX2 and AVX-512; the steps between those would only cost build time.
target_compile_definitions(lockstep_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)")

if(LOCKSTEP_CUDA)
  lockstep_compile_alone(kernels SOURCES kernels/update_cuda.cu OPTIONS --fmad=false)
  target_link_libraries(lockstep_device PRIVATE LibTorch::cuda CUDA::cudart)
  lockstep_compile_alone(kernels SOURCES kernels/cuda_stream.cpp kernels/row_entropy_cuda.cu)
  target_link_libraries(lockstep_kernels PRIVATE LibTorch::cuda CUDA::cudart)
else()
  lockstep_compile_alone(kernels SOURCES kernels/no_cuda.cpp)
endif()
