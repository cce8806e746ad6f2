set(MPI_CXX_SKIP_MPICXX ON)

find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(Crc32c CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(JPEG REQUIRED)
find_package(LibArchive REQUIRED)
find_package(LibTorch REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PNG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

# The files of an MPI that is named by its compiler, and not those of another in CMAKE_PREFIX_PATH.
block(PROPAGATE MPI_CXX_INCLUDE_DIRS)
  if(MPI_CXX_COMPILER)
    set(CMAKE_FIND_USE_CMAKE_PATH OFF)
  endif()
  find_package(MPI REQUIRED COMPONENTS CXX)
endblock()

# For libraries that ship no CMake package: defines the target <name>::<name>.
function(lockstep_find_library name header)
  find_path(${name}_INCLUDE_DIR ${header} HINTS ${ARGN} PATH_SUFFIXES include REQUIRED)
  find_library(${name}_LIBRARY NAMES ${name} lib${name}.so.2 NAMES_PER_DIR
    HINTS ${ARGN} PATH_SUFFIXES lib REQUIRED)
  add_library(${name}::${name} SHARED IMPORTED)
  set_target_properties(${name}::${name} PROPERTIES
    IMPORTED_LOCATION "${${name}_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${${name}_INCLUDE_DIR}")
endfunction()

# Where there is a GNU libiconv, as in conda, its header hides the C library's.
find_library(Iconv_LIBRARY iconv)
if(Iconv_LIBRARY)
  set(Iconv_IS_BUILT_IN OFF)
else()
  set(Iconv_IS_BUILT_IN ON)
endif()
find_package(Iconv REQUIRED)

# The header alone: its CMake package would turn on TLS and compression, which the ranks don't use.
find_path(httplib_INCLUDE_DIR httplib.h REQUIRED)
lockstep_find_library(gif gif_lib.h)
lockstep_find_library(hwloc hwloc.h)
lockstep_find_library(tiff tiffio.h)
lockstep_find_library(utf8proc utf8proc.h)
lockstep_find_library(webp webp/decode.h)
lockstep_find_library(webpdemux webp/demux.h)
lockstep_find_library(xxhash xxhash.h)

if(LOCKSTEP_CUDA)
  # Machine code for every generation that the compiler knows, since an older driver can't compile its PTX.
  set(CMAKE_CUDA_ARCHITECTURES all-major CACHE STRING "")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  # A process must hold one NCCL, so prefer the one beside PyTorch's wheel, which LibTorch loads.
  lockstep_find_library(nccl nccl.h "${LibTorch_PREFIX}/../nvidia/nccl")
endif()
