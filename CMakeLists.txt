cmake_minimum_required(VERSION 3.26)
project(Lockstep VERSION 0.2.0 LANGUAGES C CXX)

option(LOCKSTEP_CUDA "Build the CUDA device and the NCCL back end" OFF)
option(LOCKSTEP_PYTHON "Build the engine as a Python extension module too" ON)
option(LOCKSTEP_TESTS "Build the tests" ON)
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")

# In every build type: LibTorch is built with it, and its RecordFunction has another layout without.
add_compile_definitions(NDEBUG)
# The layers are also linked into Python's extension module. Nothing replaces their functions at run time, so
# the compiler may inline them as it does in a program.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)

include(Dependencies)
include(Layers)
if(LOCKSTEP_PYTHON)
  # pybind11 comes with PyTorch, whose tensors the module takes through the same version of it.
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_library(LibTorch_torch_python torch_python HINTS "${LibTorch_PREFIX}/lib" REQUIRED)
  add_library(LibTorch::python INTERFACE IMPORTED)
  target_link_libraries(LibTorch::python INTERFACE "${LibTorch_torch_python}" LibTorch::cpu)
endif()

add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(job)
add_subdirectory(loader)
add_subdirectory(collectives)
add_subdirectory(worker)
add_subdirectory(launcher)
include(Install)
if(LOCKSTEP_TESTS)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
