#pragma once

// LOCKSTEP_PORTABLE marks arithmetic that the CPU and CUDA kernels share.
#ifdef __CUDACC__
#define LOCKSTEP_PORTABLE __host__ __device__ __forceinline__
#else
#define LOCKSTEP_PORTABLE [[gnu::always_inline]] inline
#endif
