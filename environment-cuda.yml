# What builds, runs and tests Lockstep on GPUs. LibTorch, NCCL and cuDNN come from PyTorch's own wheel,
# which is what GPU hosts have, so this one build also serves the offline bundle.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake=4
  - ninja=1.13
  - ccache=4
  - patchelf=0.19
  - cuda-nvcc=13.0
  - cuda-cudart-dev=13.0
  - openmpi=5.0
  - cli11=2.7
  - cpp-httplib=0.43
  - giflib=5.2
  - libcrc32c=1.1
  - libarchive=3.8.*=lgpl*  # the other build links LZO, whose GPL would cover the wheel
  - libcurl=8
  - libhwloc=2.13
  - libhwy=1
  - libjpeg-turbo=3
  - libpng=1.6
  - libprotobuf=7.35
  - libtiff=4.7
  - libutf8proc=2.11
  - libwebp-base=1.6
  - nlohmann_json=3.12
  - openssl=3
  - spdlog=1.17
  - xxhash=0.8
  - yaml-cpp=0.8
  - zlib=1.3
  # Only for tests. pip builds the wheel with those above.
  - gtest=1.17
  - gmock=1.17
  - rapidcheck=2023.4.13
  - python=3.12
  - safetensors=0.8
  - pyyaml=6
  - pytest=9
  - pytest-timeout=2.4
  - pytest-xdist=3
  - pip
  - pip:
      - cloudpickle==3.*
      - tensorboard==2.22.*
      - transformers==5.*
      - torch==2.11.0
      - torchvision==0.26.0
