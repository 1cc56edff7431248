// Runs any rule over a stretch of one segment. Compiled once for each instruction set.
#include <type_traits>

#include "cpu/kernel.hpp"
#include "cpu/noise_block.hpp"
#include "cpu/storage.hpp"
#include "rules/all.hpp"

namespace softleap {
namespace {

template <class T>
struct Scratch {
  alignas(64) T operand[kMaxOperands][kBlock];
  alignas(64) T term[kMaxSums][kBlock];
  alignas(64) T carry[kBlock];
  alignas(64) T noise[kBlock];
};

// One vector's worth of a block, as a rule sees it.
template <class T>
struct Element {
  using V = Batch<T>;

  T* const* operands;
  Scratch<T>& scratch;
  int index;
  V carry;

  SOFTLEAP_INLINE bool has(int operand) const { return operands[operand] != nullptr; }
  SOFTLEAP_INLINE V get(int operand) const { return V::load_unaligned(operands[operand] + index); }
  SOFTLEAP_INLINE void set(int operand, V value) {
    value.store_unaligned(operands[operand] + index);
  }
  SOFTLEAP_INLINE V noise() const { return V::load_aligned(scratch.noise + index); }
  SOFTLEAP_INLINE void put_term(int sum, V value) {
    value.store_aligned(scratch.term[sum] + index);
  }
};

// Eight running sums on every instruction set, so the order of additions never changes.
template <class T>
SOFTLEAP_INLINE double sum_terms(const T* terms, int count) {
  double lane[8] = {};
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int j = 0; j < 8; ++j) lane[j] += terms[i + j];
  }
  double sum = 0;
  for (; i < count; ++i) sum += terms[i];
  for (const double part : lane) sum += part;
  return sum;
}

template <int Stage, class R, class T>
SOFTLEAP_INLINE void run_stages(const R& rule, T* const* operands, Scratch<T>& scratch, int count) {
  using V = Batch<T>;
  constexpr bool kLast = Stage == R::kStages - 1;
  if (kLast || rule.needs_early_stages()) {
    for (int i = 0; i < count; i += V::size) {
      const V carry = Stage > 0 ? V::load_aligned(scratch.carry + i) : V(T{0});
      Element<T> element{operands, scratch, i, carry};
      rule.template apply<Stage>(element);
      if (!kLast) element.carry.store_aligned(scratch.carry + i);
    }
  }
  if constexpr (!kLast) run_stages<Stage + 1>(rule, operands, scratch, count);
}

template <Noise Kind, class T>
SOFTLEAP_INLINE void fill_noise(const NoiseBlock& noise, i64 first, int count, T* out) {
  if constexpr (std::is_same_v<T, float>) {
    noise.fill<Kind>(first, count, out);
  } else {
    alignas(64) float narrow[kBlock];
    noise.fill<Kind>(first, count, narrow);
    convert(narrow, count, out);
  }
}

template <template <class> class AnyRule, class T>
void run_blocks(const Segment& segment, i64 begin, i64 end, double* sums) {
  using R = AnyRule<Batch<T>>;
  constexpr Format kOwnFormat = sizeof(T) == 4 ? Format::kFloat32 : Format::kFloat64;
  constexpr int kLanes = Batch<T>::size;

  const R rule(*reinterpret_cast<const typename R::Settings*>(segment.settings),
               static_cast<double>(segment.step));
  const NoiseBlock noise(segment.noise_key, segment.step);
  Scratch<T> scratch;

  for (i64 first = begin; first < end; first += kBlock) {
    const int count = static_cast<int>(end - first < kBlock ? end - first : kBlock);
    const int padded = (count + kLanes - 1) / kLanes * kLanes;

    // Other formats and ragged ends go through scratch, so one loop serves every element.
    T* operands[R::kOperands];
    for (int k = 0; k < R::kOperands; ++k) {
      if (segment.format[k] == kOwnFormat && count == padded) {
        operands[k] = static_cast<T*>(segment.data[k]) + first;
      } else if (segment.format[k] == Format::kAbsent) {
        operands[k] = nullptr;
      } else {
        operands[k] = scratch.operand[k];
        Batch<T>(T{1}).store_aligned(operands[k] + padded - kLanes);
        load_block(segment, k, first, count, operands[k]);
      }
    }
    if constexpr (R::kNoise != Noise::kNone) {
      if (rule.needs_noise()) fill_noise<R::kNoise>(noise, first, padded, scratch.noise);
    }

    run_stages<0>(rule, operands, scratch, padded);

    for (int k = 0; k < R::kOperands; ++k) {
      if ((R::kWritten >> k & 1) && operands[k] == scratch.operand[k]) {
        store_block(segment, k, first, count, operands[k]);
      }
    }
    for (int k = 0; k < R::kSums; ++k) sums[k] += sum_terms(scratch.term[k], count);
  }
}

template <template <class> class AnyRule>
void run(const Segment& segment, i64 begin, i64 end, double* sums) {
  (segment.is_double ? run_blocks<AnyRule, double> : run_blocks<AnyRule, float>)(segment, begin,
                                                                                 end, sums);
}

template <template <class> class AnyRule>
constexpr Kernel kernel_of() {
  using R = AnyRule<Floats>;
  static_assert(R::kOperands <= kMaxOperands && R::kSums <= kMaxSums);
  constexpr int kSettings = sizeof(typename R::Settings) / sizeof(double);
  return {R::kName, R::kOperands, kSettings, R::kSums, R::kWritten, R::kOptional, run<AnyRule>};
}

}  // namespace

#define SOFTLEAP_KERNEL(AnyRule) kernel_of<AnyRule>(),
extern const Kernel SOFTLEAP_KERNELS[] = {SOFTLEAP_FOR_EACH_RULE(SOFTLEAP_KERNEL){}};

}  // namespace softleap
