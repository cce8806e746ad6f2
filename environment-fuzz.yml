# The compiler for the fuzz targets. The libraries are environment.yml's.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-22
  - compiler-rt=22
  - llvm-tools=22  # for the symbolizer
