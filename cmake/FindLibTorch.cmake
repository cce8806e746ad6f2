# Finds LibTorch in CMAKE_PREFIX_PATH, LibTorch_ROOT, or the PyTorch that python3 imports.
# Defines LibTorch::cpu and, with LOCKSTEP_CUDA, LibTorch::cuda.
#
# PyTorch's own TorchConfig.cmake wants the development files of every CUDA library that LibTorch was
# built with. Lockstep calls none of those directly.

execute_process(
  COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE python_torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)

find_path(LibTorch_INCLUDE_DIR ATen/ATen.h HINTS "${python_torch}/include")
set(libraries c10 torch_cpu)
if(LOCKSTEP_CUDA)
  list(APPEND libraries c10_cuda torch_cuda)
endif()
foreach(library IN LISTS libraries)
  find_library(LibTorch_${library} ${library} HINTS "${python_torch}/lib")
endforeach()

list(TRANSFORM libraries PREPEND LibTorch_)
include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch REQUIRED_VARS LibTorch_INCLUDE_DIR ${libraries})
cmake_path(GET LibTorch_INCLUDE_DIR PARENT_PATH LibTorch_PREFIX)

add_library(LibTorch::cpu INTERFACE IMPORTED)
target_link_libraries(LibTorch::cpu INTERFACE "${LibTorch_torch_cpu}" "${LibTorch_c10}")
# Per-operator headers compile in a tenth of the time of ATen/ATen.h.
target_compile_definitions(LibTorch::cpu INTERFACE AT_PER_OPERATOR_HEADERS)
# Searched last, because the wheel's folder also holds copies of other projects' headers.
target_compile_options(LibTorch::cpu INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:SHELL:-idirafter ${LibTorch_INCLUDE_DIR}>")
# LibTorch finds its own dependencies at run time.
target_link_options(LibTorch::cpu INTERFACE "LINKER:--allow-shlib-undefined")

if(LOCKSTEP_CUDA)
  add_library(LibTorch::cuda INTERFACE IMPORTED)
  target_link_libraries(LibTorch::cuda INTERFACE "${LibTorch_torch_cuda}" "${LibTorch_c10_cuda}" LibTorch::cpu)
  # NVRTC loads its built-ins by name, and outside Python nothing has loaded the wheel's copy for it.
  target_link_options(LibTorch::cuda INTERFACE "LINKER:-rpath,${LibTorch_PREFIX}/../nvidia/cu13/lib")
endif()
