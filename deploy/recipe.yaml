# The conda packages. ./run package builds them with rattler-build, and sets `kind`.
context:
  device: ${{ "cuda" if kind == "conda-cuda" else "cpu" }}

package:
  name: lockstep
  version: 0.2.0

source:
  path: ..

build:
  string: ${{ device }}_h${{ hash }}
  script:
    - cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG"
      -DCMAKE_PREFIX_PATH="$PREFIX" -DCMAKE_INSTALL_LIBDIR=lib -DLibTorch_ROOT="$PREFIX" -DLOCKSTEP_TESTS=OFF
      -DPython_EXECUTABLE="$PYTHON" -DLOCKSTEP_CUDA=${{ "ON" if device == "cuda" else "OFF" }}
    - cmake --build build --parallel "$CPU_COUNT"
    - cmake --install build --prefix "$PREFIX" --component programs

requirements:
  build:
    - gxx_linux-64 14.*
    - sysroot_linux-64 2.28.*
    - cmake 4.*
    - ninja 1.13.*
    - if: device == "cuda"
      then: [cuda-nvcc 12.9.*]
  # As in environment.yml. Each library adds itself to what the package needs.
  host:
    - if: device == "cuda"
      then: [pytorch 2.10.* cuda129_mkl*, libprotobuf, cuda-cudart-dev, nccl] # LibTorch decides their versions
      else:
        - pytorch 2.13.* cpu_mkl*
        - libprotobuf 7.35.*
    - python 3.12.*
    - libtorch
    - pybind11
    - openmpi 5.0.*
    - cli11 2.7.*
    - cpp-httplib 0.43.*
    - giflib 5.2.*
    - libcrc32c 1.1.*
    - libarchive 3.8.*
    - libcurl 8.*
    - libhwloc 2.13.*
    - libhwy 1.*
    - libjpeg-turbo 3.*
    - libpng 1.6.*
    - libabseil
    - libiconv
    - libtiff 4.7.*
    - libutf8proc 2.11.*
    - libwebp-base 1.6.*
    - nlohmann_json 3.12.*
    - openssl 3.*
    - fmt
    - spdlog 1.17.*
    - xxhash 0.8.*
    - yaml-cpp 0.8.*
    - zlib 1.3.*
  run:
    - libtorch * ${{ device }}*mkl*
  # The trainer needs no Python. The engine is for those who add this one and its PyTorch.
  ignore_run_exports:
    from_package: [python, pytorch, pybind11]

tests:
  - script:
      - trainrun --version
      - trainer --train_steps 20 --model_dir demo

about:
  summary: A data-parallel trainer for exported PyTorch models
  license: Apache-2.0
  license_file: LICENSE
