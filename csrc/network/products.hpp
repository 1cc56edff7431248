// The three matrix products of a dense layer, on one tile of rows, in register-sized blocks.
#pragma once

#include "cpu/vector.hpp"
#include "network/passes.hpp"

namespace softleap::network {
namespace {

// Accumulators in a block: 16 where there are 32 registers, and 8 where there are 16.
constexpr int kTall = 4;
constexpr int kWide = SOFTLEAP_VECTOR_BITS == 512 || XSIMD_WITH_NEON64 ? 4 : 2;

template <int N>
struct Size {
  static constexpr int value = N;
};

// Covers [first, count) with blocks of Most, then of half that, and so on.
template <int Most, class Body>
SOFTLEAP_INLINE void in_blocks(int count, Body body, int first = 0) {
  for (; first + Most <= count; first += Most) body(Size<Most>{}, first);
  if constexpr (Most > 1) in_blocks<Most / 2>(count, body, first);
}

template <class T>
SOFTLEAP_INLINE Batch<T> load(const T* from) {
  return Batch<T>::load_unaligned(from);
}

// The rows of one tile: `vectors` of them, and `stride` elements from one feature to the next.
struct Tile {
  i64 stride;
  int vectors;
};

// finish(o, place, start(o) + the sum over i of weight(o, i) * source(i)[place])
template <class T, class Start, class Weight, class Source, class Finish>
SOFTLEAP_INLINE void combine(Tile tile, int outputs, int inputs, Start start, Weight weight,
                             Source source, Finish finish) {
  using V = Batch<T>;
  in_blocks<kTall>(outputs, [&](auto tall, int first) {
    in_blocks<kWide>(tile.vectors, [&](auto wide, int vector) {
      constexpr int kOutputs = decltype(tall)::value, kVectors = decltype(wide)::value;
      const i64 place = vector * V::size;
      V sums[kOutputs][kVectors];
      SOFTLEAP_UNROLL
      for (int o = 0; o < kOutputs; ++o) {
        SOFTLEAP_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[o][v] = V(start(first + o));
      }
      for (int i = 0; i < inputs; ++i) {
        const T* values = source(i) + place;
        SOFTLEAP_UNROLL
        for (int o = 0; o < kOutputs; ++o) {
          const V factor(weight(first + o, i));
          SOFTLEAP_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[o][v] = fma(factor, load(values + v * V::size), sums[o][v]);
          }
        }
      }
      SOFTLEAP_UNROLL
      for (int o = 0; o < kOutputs; ++o) {
        SOFTLEAP_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          finish((first + o) * tile.stride + place + v * V::size, sums[o][v]);
        }
      }
    });
  });
}

// The layer's values, with a ReLU already applied. Other activations take a pass of their own.
template <class T>
void forward(const Layer<T>& given, const T* below, Tile tile) {
  using V = Batch<T>;
  const Layer<T> layer = given;  // a copy, which no store can change
  const auto multiply = [&](auto finish) {
    combine<T>(
        tile, layer.outputs, layer.inputs,
        [=](int o) { return layer.bias ? layer.bias[o] + layer.rounding : layer.rounding; },
        [=](i64 o, int i) { return layer.weight[o * layer.inputs + i]; },
        [=](int i) { return below + layer.reads[i] * tile.stride; }, finish);
  };
  if (layer.rounding > 0) {
    const V width(layer.rounding), rate(1 / (2 * layer.rounding));
    return multiply([=](i64 place, V shifted) {
      const V slope = min(max(shifted * rate, V(0)), V(1));
      slope.store_unaligned(layer.slopes + place);
      (slope * xsimd::fnma(width, slope, shifted)).store_unaligned(layer.values + place);
    });
  }
  const V floor(layer.activation.function == Function::kRelu ? T(0) : -T(INFINITY));
  multiply([=](i64 place, V sum) { max(sum, floor).store_unaligned(layer.values + place); });
}

// Replaces the values of the layer below with the loss's derivatives by what it activates.
template <class T>
void backward(const Layer<T>& given, const Layer<T>& below, Tile tile) {
  using V = Batch<T>;
  const Layer<T> layer = given;
  T* const values = below.values;
  const T* const slopes = below.slopes;
  const bool is_sharp = below.activation.function == Function::kRelu && !(below.rounding > 0);
  const bool is_linear = below.activation.function == Function::kNone;
  combine<T>(
      tile, layer.inputs, layer.outputs, [](int) { return T(0); },
      [=](int i, i64 o) { return layer.weight[o * layer.inputs + i]; },
      [=](int o) { return layer.values + o * tile.stride; },
      [=](i64 place, V sum) {
        if (is_sharp) {
          sum = select(load(values + place) > V(0), sum, V(0));
        } else if (!is_linear) {
          sum *= load(slopes + place);
        }
        sum.store_unaligned(values + place);
      });
}

// Adds this tile's share to the gradients. They stay vectors, to be summed once for all tiles.
template <class T>
void accumulate(const Layer<T>& given, const T* below, Tile tile, bool fresh) {
  using V = Batch<T>;
  const Layer<T> layer = given;
  const i64 end = tile.vectors * V::size;
  T* const bias_partials = layer.partials + i64{layer.outputs} * layer.inputs * V::size;
  in_blocks<kTall>(layer.outputs, [&](auto tall, i64 first) {
    constexpr int kOutputs = decltype(tall)::value;
    const T* errors = layer.values + first * tile.stride;
    in_blocks<kWide>(layer.inputs, [&](auto wide, int input) {
      constexpr int kInputs = decltype(wide)::value;
      const auto partial = [&](int o, int i) {
        return layer.partials + ((first + o) * layer.inputs + input + i) * V::size;
      };
      V sums[kOutputs][kInputs];
      const T* sources[kInputs];
      SOFTLEAP_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        sources[i] = below + layer.reads[input + i] * tile.stride;
        SOFTLEAP_UNROLL
        for (int o = 0; o < kOutputs; ++o) sums[o][i] = fresh ? V(0) : load(partial(o, i));
      }
      for (i64 place = 0; place < end; place += V::size) {
        SOFTLEAP_UNROLL
        for (int o = 0; o < kOutputs; ++o) {
          const V error = load(errors + o * tile.stride + place);
          SOFTLEAP_UNROLL
          for (int i = 0; i < kInputs; ++i) {
            sums[o][i] = fma(error, load(sources[i] + place), sums[o][i]);
          }
        }
      }
      SOFTLEAP_UNROLL
      for (int o = 0; o < kOutputs; ++o) {
        SOFTLEAP_UNROLL
        for (int i = 0; i < kInputs; ++i) sums[o][i].store_unaligned(partial(o, i));
      }
    });
    if (!layer.bias) return;
    T* partials = bias_partials + first * V::size;
    V sums[kOutputs];
    SOFTLEAP_UNROLL
    for (int o = 0; o < kOutputs; ++o) sums[o] = fresh ? V(0) : load(partials + o * V::size);
    for (i64 place = 0; place < end; place += V::size) {
      SOFTLEAP_UNROLL
      for (int o = 0; o < kOutputs; ++o) sums[o] += load(errors + o * tile.stride + place);
    }
    SOFTLEAP_UNROLL
    for (int o = 0; o < kOutputs; ++o) sums[o].store_unaligned(partials + o * V::size);
  });
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <class V>
SOFTLEAP_INLINE V sum_each(const V* vectors) {
  return xsimd::haddp(vectors);
}

#if SOFTLEAP_VECTOR_BITS == 512
// xsimd's returns these sixteen sums in another order.
SOFTLEAP_INLINE Floats sum_each(const Floats* vectors) {
  const Words even(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30), odd = even + 1;
  const auto halve = [&](Floats a, Floats b) {
    return Floats(_mm512_permutex2var_ps(a, even, b)) + Floats(_mm512_permutex2var_ps(a, odd, b));
  };
  const auto quarter = [&](const Floats* four) {
    return halve(halve(four[0], four[1]), halve(four[2], four[3]));
  };
  const Floats quarters[] = {quarter(vectors), quarter(vectors + 4), quarter(vectors + 8),
                             quarter(vectors + 12)};
  return quarter(quarters);
}
#endif

// totals[i] is the sum of the lanes of vector i.
template <class T>
void sum_lanes(const T* partials, i64 count, T* totals) {
  using V = Batch<T>;
  constexpr i64 kLanes = V::size;
  i64 i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    sum_each(reinterpret_cast<const V*>(partials) + i).store_unaligned(totals + i);
  }
  for (; i < count; ++i) totals[i] = xsimd::reduce_add(load(partials + i * kLanes));
}

}  // namespace
}  // namespace softleap::network
