lockstep_program(capture_rules capture_rules_test.cpp)
target_link_libraries(capture_rules PRIVATE CUDA::cudart GTest::gmock_main)

cmake_path(GET LibTorch_torch_cuda PARENT_PATH torch_libraries)
add_custom_command(OUTPUT stubs.c DEPENDS double/stubs.py VERBATIM
  COMMAND python3 "${CMAKE_CURRENT_SOURCE_DIR}/double/stubs.py" "${CMAKE_NM}" stubs.c
    "${LibTorch_torch_cuda}" "${LibTorch_c10_cuda}" "${torch_libraries}/libcaffe2_nvrtc.so")

add_library(cuda_double SHARED double/calls.cpp double/cublas.cpp double/devices.cpp double/driver.cpp
  double/kernels.cpp double/memory.cpp double/nccl.cpp double/streams.cpp double/step_status.cpp stubs.c)
target_include_directories(cuda_double PRIVATE "${PROJECT_SOURCE_DIR}")
lockstep_warnings(cuda_double)
target_link_libraries(cuda_double PRIVATE CUDA::cudart LibTorch::cpu MPI::MPI_CXX nccl::nccl)
# Beside the programs, where tests look for it and the dynamic linker does not.
set_target_properties(cuda_double PROPERTIES NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_link_options(cuda_double PRIVATE LINKER:-soname,libcuda.so.1)
