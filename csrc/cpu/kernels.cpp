// Runs any rule over a stretch of one segment. Compiled once for each instruction set.
#include <type_traits>

#include "cpu/block.hpp"
#include "cpu/noise_block.hpp"
#include "cpu/table_power.hpp"
#include "rules/all.hpp"

namespace softleap {
namespace {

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

template <template <class> class AnyRule, class T, unsigned Narrow = 0>
void run_blocks(const Segment& segment, i64 begin, i64 end, double* sums) {
  using R = AnyRule<Batch<T>>;
  const R rule(*reinterpret_cast<const typename R::Settings*>(segment.settings),
               static_cast<double>(segment.step));
  const NoiseBlock noise(segment.noise_key, segment.step);
  Scratch<T> scratch;

  for (i64 first = begin; first < end; first += kBlock) {
    const int count = static_cast<int>(end - first < kBlock ? end - first : kBlock);
    Block<R, T, Narrow> block(segment, first, count, scratch);
    if constexpr (R::kNoise != Noise::kNone) {
      if (rule.needs_noise()) {
        fill_noise<R::kNoise>(noise, first, block.padded_count(), scratch.noise);
      }
    }
    block.apply(rule);
    block.write_back();
    for (int k = 0; k < R::kSums; ++k) sums[k] += sum_terms(scratch.term[k], count);
  }
}

// If the operands in Narrow are all bfloat16, runs the whole blocks and returns where they end.
template <template <class> class AnyRule, unsigned Narrow>
i64 run_narrow(const Segment& segment, i64 begin, i64 end, double* sums) {
  for (int k = 0; k < kMaxOperands; ++k) {
    const Format format = segment.format[k];
    if ((Narrow >> k & 1) && format != Format::kBFloat16 && format != Format::kAbsent) return begin;
  }
  end -= (end - begin) % kBlock;
  if (begin < end) run_blocks<AnyRule, float, Narrow>(segment, begin, end, sums);
  return end;
}

template <template <class> class AnyRule>
void run(const Segment& segment, i64 begin, i64 end, double* sums) {
  using R = AnyRule<Floats>;
  if (segment.is_double) return run_blocks<AnyRule, double>(segment, begin, end, sums);
  if constexpr (R::kOftenNarrow != 0) {
    begin = run_narrow<AnyRule, (1u << R::kOperands) - 1>(segment, begin, end, sums);
    begin = run_narrow<AnyRule, R::kOftenNarrow>(segment, begin, end, sums);
  }
  if (begin < end) run_blocks<AnyRule, float>(segment, begin, end, sums);
}

template <template <class> class AnyRule>
constexpr Kernel kernel_of() {
  using R = AnyRule<Floats>;
  static_assert(R::kOperands <= kMaxOperands && R::kSums <= kMaxSums);
  constexpr int kSettings = sizeof(typename R::Settings) / sizeof(double);
  return {R::kName, R::kSettingNames, R::kOperands, kSettings,
          R::kSums, R::kWritten,      R::kOptional, run<AnyRule>};
}

}  // namespace

#define SOFTLEAP_KERNEL(AnyRule) kernel_of<AnyRule>(),
extern const Kernel SOFTLEAP_KERNELS[] = {SOFTLEAP_FOR_EACH_RULE(SOFTLEAP_KERNEL){}};

}  // namespace softleap
