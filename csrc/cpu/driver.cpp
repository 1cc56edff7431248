#include "cpu/driver.hpp"

#include <algorithm>

#include "cpu/flush_denormals.hpp"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace softleap {
namespace {

constexpr i64 kChunk = 2048;       // threads meet, and partial sums end, at multiples of this
constexpr i64 kSegmentCost = 192;  // setting a segment up, in elements
constexpr i64 kLeastShare = 4096;  // less work than this does not pay for waking a thread

// A forked child has OpenMP's bookkeeping but not its threads, and would wait for them for ever.
bool forked = false;
#ifndef _WIN32
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif

i64 chunks_in(i64 size) { return (size + kChunk - 1) / kChunk; }

// With the table laid end to end, runs the chunks that start in [low, high).
void run_share(const Kernel& kernel, const std::vector<Segment>& table, i64 low, i64 high,
               double* partials) {
  const FlushDenormals flush;
  i64 start = 0;
  for (const Segment& segment : table) {
    const auto chunk_at = [&](i64 place) {
      return chunks_in(std::clamp<i64>(place - start, 0, segment.size));
    };
    const i64 first = chunk_at(low), last = chunk_at(high);
    const i64 stride = kernel.sums > 0 ? 1 : last - first;
    for (i64 chunk = first; chunk < last; chunk += stride) {
      kernel.run(segment, chunk * kChunk, std::min((chunk + stride) * kChunk, segment.size),
                 partials + chunk * kernel.sums);
    }
    partials += chunks_in(segment.size) * kernel.sums;
    start += segment.size + kSegmentCost;
    if (start >= high) break;
  }
}

}  // namespace

int usable_threads(int wanted) { return forked ? 1 : std::max(wanted, 1); }

void run_table(const Kernel& kernel, const std::vector<Segment>& table, int threads, double* sums) {
  i64 work = 0, chunks = 0;
  for (const Segment& segment : table) {
    work += segment.size + kSegmentCost;
    chunks += chunks_in(segment.size);
  }
  std::vector<double> partials(static_cast<size_t>(chunks * kernel.sums));

  const i64 shares = std::min<i64>(usable_threads(threads), work / kLeastShare);
  if (shares <= 1) {
    run_share(kernel, table, 0, work, partials.data());
  } else {
    // Always the whole team: libgomp ends and restarts threads when a team's size changes.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int share = 0; share < static_cast<int>(shares); ++share) {
      run_share(kernel, table, work * share / shares, work * (share + 1) / shares, partials.data());
    }
  }

  if (kernel.sums == 0) return;
  const double* partial = partials.data();
  for (const Segment& segment : table) {
    std::fill_n(sums, kernel.sums, 0.0);
    for (i64 chunk = chunks_in(segment.size); chunk > 0; --chunk) {
      for (int k = 0; k < kernel.sums; ++k) sums[k] += *partial++;
    }
    sums += kernel.sums;
  }
}

void run_tasks(int count, int threads, const std::function<void(int)>& task) {
  const auto run = [&](int index) {
    const FlushDenormals flush;
    task(index);
  };
  if (usable_threads(threads) == 1) {
    for (int index = 0; index < count; ++index) run(index);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(dynamic, 1)
  for (int index = 0; index < count; ++index) run(index);
}

int openmp_version() {
#ifdef _OPENMP
  return _OPENMP;
#else
  return 0;
#endif
}

}  // namespace softleap
