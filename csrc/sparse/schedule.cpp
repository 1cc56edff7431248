#include "sparse/schedule.hpp"

#include <algorithm>
#include <atomic>

#include "cpu/driver.hpp"
#include "cpu/flush_denormals.hpp"
#include "sparse/tile.hpp"

#ifdef _OPENMP
// Declared here because Apple's compiler has no omp.h.
extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();
#endif

namespace softleap::sparse {
namespace {

constexpr double kWakeCycles = 30e3;  // less work than this does not pay for waking threads
constexpr double kMeetCycles = 50e3;  // nor, in each step, for sharing a tile

Member this_member() {
#ifdef _OPENMP
  return {omp_get_thread_num(), omp_get_num_threads()};
#else
  return {0, 1};
#endif
}

// Each thread has whole tiles while they go round. All then share each of the rest.
bool run_part(const Schedule& schedule, const float* in, float* out, Workspace* spaces,
              std::atomic<i64>* taken, Member member) {
  const FlushDenormals flush;
  const i64 in_size = schedule.input.size(), out_size = schedule.output.size();
  Workspace& own = spaces[member.index];
  bool moderate = true;
  for (const Stretch& stretch : schedule.stretches) {
    const Plan& plan = *stretch.plan;
    const auto run = [&](i64 tile, const Workspace& space, Member team) {
      const i64 first = tile * plan.group;
      const int examples = static_cast<int>(std::min<i64>(plan.group, stretch.examples - first));
      moderate &= run_tile(plan, in + first * in_size, examples, out + first * out_size,
                           space.planes(), own.partial(), team);
    };
    const i64 tiles = stretch.tiles();
    const i64 whole = stretch.is_worth_sharing() ? tiles - tiles % member.count : tiles;
    for (i64 tile = member.index; tile < whole; tile = member.count + (*taken)++) {
      own.prepare(plan);
      run(tile, own, {0, 1});
    }
    if (whole < tiles) {
      if (member.index == 0) own.prepare(plan);
      for (i64 tile = whole; tile < tiles; ++tile) run(tile, spaces[0], member);
      if (&stretch != &schedule.stretches.back()) {
#pragma omp barrier
      }
    }
    in += stretch.examples * in_size;
    out += stretch.examples * out_size;
    ++taken;
  }
  return moderate;
}

}  // namespace

bool Stretch::is_worth_sharing() const {
  return tile_cycles > kMeetCycles * static_cast<double>(plan->steps.size() + 2);
}

bool Schedule::run(const float* in, float* out, int threads) const {
  double cycles = 0;
  i64 floats = 0;
  bool divides = false;
  for (const Stretch& stretch : stretches) {
    cycles += stretch.tile_cycles * static_cast<double>(stretch.tiles());
    floats = std::max(floats, stretch.plan->floats);
    divides |= stretch.tiles() > 1 || stretch.is_worth_sharing();
  }
  threads = divides && cycles > kWakeCycles ? usable_threads(threads) : 1;

  // The caller's own, so that callers never meet; and made here, where an exception can leave.
  static thread_local std::vector<Workspace> kept;
  if (static_cast<int>(kept.size()) < threads) kept.resize(threads);
  Workspace* const spaces = kept.data();
  for (int i = 0; i < threads; ++i) spaces[i].reserve(floats);

  std::atomic<i64> taken[2] = {0, 0};  // tiles, of each stretch
  std::atomic<bool> moderate = true;
  if (threads == 1) {
    moderate = run_part(*this, in, out, spaces, taken, {0, 1});
  } else {
#pragma omp parallel num_threads(threads)
    if (!run_part(*this, in, out, spaces, taken, this_member())) moderate = false;
  }
  for (int i = 0; i < threads; ++i) spaces[i].trim();
  return moderate;
}

}  // namespace softleap::sparse
