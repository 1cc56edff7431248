// One parallel region over a table of segments, cut by element count.
#pragma once

#include <functional>
#include <vector>

#include "cpu/kernel.hpp"

namespace softleap {

// `sums` receives kernel.sums values per segment. Results are the same bits at any thread count.
void run_table(const Kernel& kernel, const std::vector<Segment>& table, int threads, double* sums);

// One in a forked child, which must not enter a parallel region.
int usable_threads(int wanted);

// Runs task(0) to task(count - 1), each on one thread, with denormals flushed. None may throw.
void run_tasks(int count, int threads, const std::function<void(int)>& task);

// The OpenMP version this was built with, as yyyymm, or 0 in a serial build.
int openmp_version();

}  // namespace softleap
