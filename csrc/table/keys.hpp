// The keys that select a segment's noise and its rounding.
#pragma once

#include "rules/segment.hpp"

namespace softleap {

// SplitMix64's output function, chained: mix(mix(a, b), c) is a key for (a, b, c).
inline u64 mix(u64 key, u64 value) {
  u64 z = key + (value + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

// From the name, so that adding a rule changes no other rule's noise.
inline u64 stream_of(u64 seed, const char* rule) {
  u64 key = mix(0, seed);
  for (; *rule != '\0'; ++rule) key = mix(key, static_cast<u64>(*rule));
  return key;
}

inline void set_keys(Segment& segment, u64 stream, int chain, u64 parameter) {
  segment.noise_key = mix(mix(stream, chain), parameter);
  segment.rounding_key = mix(mix(0, parameter), segment.step);
}

}  // namespace softleap
