// The sparse kernels. Compiled once for each instruction set.
#include <utility>

#include "sparse/lookup.hpp"
#include "sparse/resample.hpp"
#include "sparse/sweep.hpp"
#include "sparse/transfer.hpp"

namespace softleap::sparse {
namespace {

// The sums of a sweep take all the registers but a few.
constexpr bool kManyRegisters = SOFTLEAP_VECTOR_BITS == 512 || XSIMD_WITH_NEON64;
constexpr int kLineVectors = kManyRegisters ? 16 : 12, kPairVectors = kManyRegisters ? 14 : 6;

template <int... Line, int... Pair>
constexpr Kernels kernels_of(std::integer_sequence<int, Line...>,
                             std::integer_sequence<int, Pair...>) {
  return {kLanes,
          kWindow,
          kLineVectors,
          kPairVectors,
          {{sweep<1, Line + 1>...}, {sweep<2, Pair + 1>...}},
          sweep_scalars,
          sweep_bundles,
          resample,
          is_moderate,
          into_lanes,
          out_of_lanes};
}

}  // namespace

extern const Kernels SOFTLEAP_KERNELS = kernels_of(std::make_integer_sequence<int, kLineVectors>(),
                                                   std::make_integer_sequence<int, kPairVectors>());

}  // namespace softleap::sparse
