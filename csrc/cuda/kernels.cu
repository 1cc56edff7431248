// Runs any rule over a table of segments, a block to a tile. NVRTC compiles this on first use,
// once for each SOFTLEAP_VARIANT: the arguments of Driver, which cuda/plan.cpp spells out.
#include "cuda/quad.hpp"
#include "rules/all.hpp"

namespace softleap {
namespace {

// Adds up each sum over the block in a fixed order, so a result is the same bits on every run.
template <int Sums>
SOFTLEAP_INLINE void add_over_block(const double (&own)[kMaxSums], double* totals) {
  constexpr int kGroups = 16;
  __shared__ double parts[Sums][kThreads];
  const int thread = threadIdx.x;
#pragma unroll
  for (int k = 0; k < Sums; ++k) parts[k][thread] = own[k];
  __syncthreads();
  if (thread < Sums * kGroups) {
    double* group = parts[thread / kGroups] + thread % kGroups;
    double sum = 0;
    for (int i = 0; i < kThreads; i += kGroups) sum += group[i];
    *group = sum;
  }
  __syncthreads();
  if (thread < Sums) {
    double sum = 0;
    for (int i = 0; i < kGroups; ++i) sum += parts[thread][i];
    totals[thread] = sum;
  }
}

template <template <class> class AnyRule, class T, int EntryBytes, int Capacity, Format... Formats>
struct Driver {
  using R = AnyRule<T>;
  using Table = Arguments<R, Capacity>;
  static_assert(sizeof(Entry<R>) == EntryBytes, "the host packed another layout");
  static_assert(sizeof...(Formats) == R::kOperands);

  // The last entry that starts at or before the tile, which passes over empty ones.
  SOFTLEAP_INLINE static const Entry<R>& entry_of(const Table& table, int tile) {
    int low = 0, high = static_cast<int>(table.header.entries);
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (table.entry[middle].first_tile <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return table.entry[low];
  }

  SOFTLEAP_INLINE static void run_tile(const Table& table) {
    using Elements = Quad<R, T, Formats...>;
    const int tile = blockIdx.x;
    const Entry<R>& entry = entry_of(table, tile);
    const bool aligned = Elements::is_aligned(entry);
    const i64 begin = static_cast<i64>(tile - entry.first_tile) * kTile;
    const i64 end = entry.size - begin < kTile ? entry.size : begin + kTile;
    double sums[kMaxSums] = {};
#pragma unroll 1
    for (i64 first = begin + threadIdx.x * kQuad; first < end; first += kThreads * kQuad) {
      Elements(entry, first, sums).run(aligned);
    }
    if constexpr (R::kSums > 0) {
      add_over_block<R::kSums>(sums, table.header.partials + static_cast<i64>(tile) * R::kSums);
    }
  }

  SOFTLEAP_INLINE static void add_tiles(const Table& table) {
    if constexpr (R::kSums > 0) {
      const Entry<R>& entry = table.entry[blockIdx.x];
      double sums[kMaxSums] = {};
      for (i64 tile = threadIdx.x; tile * kTile < entry.size; tile += kThreads) {
        const double* partial = table.header.partials + (entry.first_tile + tile) * R::kSums;
#pragma unroll
        for (int k = 0; k < R::kSums; ++k) sums[k] += partial[k];
      }
      add_over_block<R::kSums>(sums, table.header.sums + static_cast<i64>(entry.place) * R::kSums);
    }
  }
};

using Chosen = Driver<SOFTLEAP_VARIANT>;

}  // namespace

// __grid_constant__ lets threads index the table where it lies, and not each in a copy.

// A block for each tile.
extern "C" __global__ void __launch_bounds__(kThreads)
    softleap_run_tiles(const __grid_constant__ Chosen::Table table) {
  Chosen::run_tile(table);
}

// A block for each entry; it follows the other for a rule that has sums.
extern "C" __global__ void __launch_bounds__(kThreads)
    softleap_add_tiles(const __grid_constant__ Chosen::Table table) {
  Chosen::add_tiles(table);
}

}  // namespace softleap
