// OpenMP's functions, also for a compiler that lacks it. Such a compiler ignores the pragmas, so every
// parallel region has a team of one thread. The kernels are right with any team that is smaller than asked.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#else
inline int omp_get_thread_num() { return 0; }
inline int omp_get_num_threads() { return 1; }
#endif
