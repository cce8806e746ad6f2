# shellcheck shell=bash disable=SC2154  # ./run sets root, prefix and cache
# The builds under sanitizers. Sourced by ./run, after `enter cpu`.

# Configures build/$1 with the compiler $2 and the flags $3, and builds the remaining arguments.
build_sanitized() {
  local folder=$root/build/$1 compiler=$2 flags="$3 -O1 -g1 -fno-omit-frame-pointer"
  shift 3
  if [[ ! -e $folder/build.ninja || $(cat "$folder/environment" 2>/dev/null) != "$prefix $compiler $flags" ]]; then
    env -u CFLAGS -u CXXFLAGS -u LDFLAGS cmake -S "$root" -B "$folder" -G Ninja --fresh --log-level WARNING \
      -DCMAKE_C_COMPILER="$prefix/bin/x86_64-conda-linux-gnu-gcc" -DCMAKE_CXX_COMPILER="$compiler" \
      -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CXX_FLAGS="$flags" -DCMAKE_PREFIX_PATH="$prefix" \
      -DLOCKSTEP_PYTHON=OFF \
      -DOpenMP_CXX_FLAGS=-fopenmp -DOpenMP_CXX_LIB_NAMES=omp -DOpenMP_omp_LIBRARY="$prefix/lib/libomp.so" \
      -DCMAKE_EXE_LINKER_FLAGS="-L$prefix/lib -Wl,--disable-new-dtags,-rpath,$prefix/lib"
    echo "$prefix $compiler $flags" >"$folder/environment"
  fi
  ninja -C "$folder" -j "${LOCKSTEP_JOBS:-$(nproc)}" "$@"
}

check_races() {
  build_sanitized races "$prefix/bin/x86_64-conda-linux-gnu-g++" -fsanitize=thread loader_tests contract_mpi
  export TSAN_OPTIONS="halt_on_error=1 suppressions=$root/tests/races.supp"
  # UCX patches mmap, and PMIx maps its store at a fixed address; the sanitizer allows neither.
  export UCX_MEM_EVENTS=no PMIX_MCA_gds=hash
  # The sanitizer needs its address ranges free, which recent kernels' randomisation does not leave them.
  local fixed=(setarch -R) bin=$root/build/races/bin
  RC_PARAMS=seed=1 timeout 300 "${fixed[@]}" "$bin/loader_tests" --gtest_brief=1
  for messages_alone in "" 1; do
    TEST_WITHOUT_SHARED_MEMORY=$messages_alone timeout 300 mpirun -np 3 --oversubscribe --mca pml ob1 --mca btl self,sm \
      "${fixed[@]}" "$bin/contract_mpi" --gtest_brief=1 3
  done
}

# fuzz [SECONDS [TARGET...]]
fuzz() {
  local seconds=${1:-180} tools target=x86_64-conda-linux-gnu folder=$root/build/fuzz
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || die "fuzz takes the seconds for each target first, not '$seconds'"
  shift || true
  tools=$(environment_prefix "$root" fuzz)/bin
  local toolchain="--no-default-config --target=$target --gcc-toolchain=$prefix --sysroot=$prefix/$target/sysroot"
  build_sanitized fuzz "$tools/clang++-22" \
    "$toolchain -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS" fuzz
  PYTHONPATH=$root/python python "$root/tests/fuzz/seeds.py" "$folder/corpus"
  (($# > 0)) || set -- "$folder"/corpus/*
  # Protocol Buffers' own code is not instrumented, and so does not mark its containers.
  export ASAN_SYMBOLIZER_PATH=$tools/llvm-symbolizer ASAN_OPTIONS=detect_container_overflow=0 UBSAN_OPTIONS=print_stacktrace=1
  # shellcheck disable=SC2016  # the inner shell expands them
  basename -a "$@" | xargs -P "$(nproc)" -I {} sh -c '
    FUZZ_TARGET=$1 "$0/bin/fuzz" -max_total_time="$2" -timeout=10 -malloc_limit_mb=1100 -rss_limit_mb=4096 \
      -artifact_prefix="$0/$1-" "$0/corpus/$1" >"$0/$1.log" 2>&1 || { echo "$1 FAILED: see $0/$1.log"; exit 1; }
    echo "$1: $(tail -n 1 "$0/$1.log")"' "$folder" {} "$seconds"
}
