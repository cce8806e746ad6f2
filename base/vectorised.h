#pragma once

// Compiles a function once for each instruction set, and picks the best when the program loads. The thread
// sanitizer is not ready that early.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define LOCKSTEP_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define LOCKSTEP_VECTORISED
#endif
