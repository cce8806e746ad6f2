lockstep_layer(worker
  registry.cpp tensors.cpp trainer.cpp
  checkpoint/safetensors.cpp checkpoint/store.cpp checkpoint/tensor_files.cpp checkpoint/writer.cpp
  control/activity.cpp control/arrival.cpp control/endpoint.cpp control/profiler.cpp control/readings.cpp
  control/requests.cpp control/watchdog.cpp
  device/autocast.cpp device/cores.cpp device/cpu_device.cpp device/placement.cpp device/seat.cpp
  graph/builder.cpp graph/executor.cpp
  kernels/update_cpu.cpp
  models/resnet.cpp models/small.cpp
  optim/optimizer.cpp optim/schedule.cpp
  parallel/reducer.cpp parallel/replica.cpp parallel/sync_batch_norm.cpp
  report/console.cpp report/reporter.cpp report/tensorboard.cpp
  tasks/classification.cpp tasks/image_input.cpp
  train/doctor.cpp train/evaluation.cpp train/feeder.cpp train/loop.cpp train/plan.cpp
  train/replicated_state.cpp
  train/session.cpp train/stepper.cpp)
target_link_libraries(lockstep_worker
  PUBLIC lockstep_collectives lockstep_loader lockstep_proto LibTorch::cpu
  PRIVATE Crc32c::crc32c hwloc::hwloc nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX OpenSSL::Crypto)
# Without contraction every instruction set rounds alike; without errno, sqrt vectorises.
set_source_files_properties(kernels/update_cpu.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno")

if(LOCKSTEP_CUDA)
  target_sources(lockstep_worker PRIVATE device/cuda_device.cpp kernels/update_cuda.cu)
  target_compile_options(lockstep_worker PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
  target_link_libraries(lockstep_worker PRIVATE LibTorch::cuda CUDA::cudart)
else()
  target_sources(lockstep_worker PRIVATE device/no_cuda.cpp)
endif()

lockstep_program(trainer main.cpp)
target_link_libraries(trainer PRIVATE lockstep_worker)
add_custom_target(programs DEPENDS trainer)
