find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
include_directories("${CMAKE_CURRENT_SOURCE_DIR}")
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)

lockstep_program(test_trainer support/operator_log.cpp support/test_trainer.cpp)
target_link_libraries(test_trainer PRIVATE lockstep_worker)

lockstep_program(fork_server support/fork_server.cpp)
target_link_libraries(fork_server PRIVATE lockstep_worker nlohmann_json::nlohmann_json)

# Never built here: a test builds it against an installed copy. This shows it to the linter.
add_library(example OBJECT EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/extension/waves.cpp")
target_link_libraries(example PRIVATE lockstep_worker)

# One contract, linked once with each back end.
add_library(contract OBJECT collectives/contract_test.cpp)
lockstep_warnings(contract)
target_link_libraries(contract PUBLIC lockstep_collectives GTest::gmock)
lockstep_program(contract_mpi collectives/host_memory.cpp)
target_link_libraries(contract_mpi PRIVATE contract)

if(LOCKSTEP_CUDA)
  lockstep_program(contract_nccl collectives/gpu_memory.cpp)
  target_link_libraries(contract_nccl PRIVATE contract CUDA::cudart)
  add_subdirectory(gpu)
endif()

lockstep_program(contract_nccl_double collectives/gpu_memory.cpp collectives/nccl_faults_test.cpp
  collectives/double/double.cpp "${PROJECT_SOURCE_DIR}/collectives/nccl/nccl_communicator.cpp")
target_include_directories(contract_nccl_double BEFORE PRIVATE collectives/double)
target_include_directories(contract_nccl_double SYSTEM BEFORE PRIVATE ${MPI_CXX_INCLUDE_DIRS})
target_link_libraries(contract_nccl_double PRIVATE contract MPI::MPI_CXX)

lockstep_program(unit_tests unit/job_test.cpp unit/substitutes_test.cpp unit/worker_test.cpp)
target_link_libraries(unit_tests PRIVATE lockstep_worker GTest::gmock_main rapidcheck)

lockstep_program(kernel_tests unit/attention_test.cpp unit/chains_test.cpp unit/kernels_test.cpp)
target_link_libraries(kernel_tests PRIVATE lockstep_tasks GTest::gmock_main hwy::hwy)

lockstep_program(compile_tests unit/passes_test.cpp)
target_link_libraries(compile_tests PRIVATE lockstep_compile GTest::gmock_main)

# Apart, and without LibTorch, so that the thread sanitizer's build is quick.
lockstep_program(loader_tests unit/loader_test.cpp unit/text_test.cpp)
target_link_libraries(loader_tests PRIVATE lockstep_loader GTest::gmock_main rapidcheck LibArchive::LibArchive OpenSSL::Crypto)

# Only ./run fuzz builds this, with clang.
add_executable(fuzz EXCLUDE_FROM_ALL fuzz/fuzz.cpp)
target_link_libraries(fuzz PRIVATE lockstep_import lockstep_launcher LibArchive::LibArchive
  nlohmann_json::nlohmann_json GTest::gtest)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
