// The bytes of one Adam step and almost no arithmetic: reads four buffers and writes three.
// bench/peers.py compiles it for the machine at hand.
#include <cstdint>

extern "C" void move_bytes(float* __restrict p, const float* __restrict g, float* __restrict m,
                           float* __restrict v, std::int64_t size, int threads) {
#pragma omp parallel for simd num_threads(threads) schedule(static)
  for (std::int64_t i = 0; i < size; ++i) {
    p[i] += g[i];
    m[i] += g[i];
    v[i] += g[i];
  }
}
