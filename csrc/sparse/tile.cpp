#include "sparse/tile.hpp"

#include <algorithm>
#include <new>

namespace softleap::sparse {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr i64 kKeptFloats = 32 << 20;

struct Share {
  i64 begin, end;
  Share(i64 total, Member member, i64 unit = 1) {
    const i64 units = (total + unit - 1) / unit;
    begin = units * member.index / member.count * unit;
    end = std::min(total, units * (member.index + 1) / member.count * unit);
  }
};

void meet(Member member) {
  if (member.count == 1) return;
#pragma omp barrier
}

void run_one_place(const Product& p, const Kernels& kernels, Sweep sweep, Member member) {
  // Bundles come longest first, so the threads take them in turns.
  const int step = member.count == 1 ? p.channels : 2 * kernels.lanes;
  for (int row = member.index * step; row < p.channels; row += member.count * step) {
    sweep.rows = &p.rows[row];
    sweep.count = std::min(step, p.channels - row);
    if (const auto& b = p.bundled) {
      kernels.sweep_bundles(sweep, {&b->turns[row / kernels.lanes], &b->bias[row],
                                    b->choices.data(), b->windows.data(), b->weights.data()});
    } else {
      kernels.sweep_scalars(sweep);
    }
  }
}

void run_patches(const Product& p, const Kernels& kernels, const Sweep& whole, Member member) {
  Sweep sweep = whole;
  const Share share(static_cast<i64>(p.patches.size()) * p.channels, member);
  for (i64 at = share.begin; at < share.end; at += sweep.count) {
    const Patch& patch = p.patches[at / p.channels];
    const i64 row = at % p.channels, floats = patch.lines * patch.vectors * kernels.lanes;
    const i64 room = p.panels > 1 ? Workspace::kPartialFloats / floats : p.channels;
    sweep.count = static_cast<int>(std::min({share.end - at, p.channels - row, room}));
    sweep.in = whole.in + patch.in;
    sweep.out = whole.out + patch.out;
    if (p.residual) sweep.residual = whole.residual + patch.residual;
    if (!p.mask.empty()) sweep.mask = &p.mask[patch.out];
    for (i64 panel = 0; panel < p.panels; ++panel) {
      sweep.rows = &p.rows[panel * p.channels + row];
      sweep.first = panel == 0;
      sweep.last = panel + 1 == p.panels;
      sweep.next_in = p.fetches && sweep.last ? sweep.in + p.in.rim * sweep.in_pitch : nullptr;
      kernels.sweep[patch.lines - 1][patch.vectors - 1](sweep);
    }
  }
}

// A row's sum is the same whichever thread has it, so the cuts may follow the thread count.
void run(const Product& p, const Plan& plan, float* planes, float* partial, Member member) {
  Sweep sweep{};
  sweep.terms = p.terms.data();
  sweep.in = planes + p.in.start;
  sweep.in_pitch = i64{p.in.pitch} * plan.group;
  sweep.out = planes + p.out.start;
  sweep.out_pitch = i64{p.out.pitch} * plan.group;
  sweep.out_plane = p.out.plane;
  if (p.residual) {
    sweep.residual = planes + p.residual->start;
    sweep.residual_pitch = i64{p.residual->pitch} * plan.group;
    sweep.residual_plane = p.residual->plane;
  }
  sweep.in_plane = p.in.plane;
  sweep.in_channels = p.in.channels;
  sweep.partial = partial;
  sweep.pool = p.pool;
  sweep.activation = p.activation;
  if (p.patches.empty()) return run_one_place(p, *plan.kernels, sweep, member);
  run_patches(p, *plan.kernels, sweep, member);
}

void run(const Pooling& p, const Plan& plan, float* planes, float*, Member member) {
  const Share share(static_cast<i64>(p.moves.size()), member);
  plan.kernels->resample(p.resampling, p.moves.data() + share.begin,
                         static_cast<int>(share.end - share.begin), planes);
}

// Calls `copy` with the place in the tensor, the place in the planes and the length of each
// stretch.
template <class Copy>
void each_stretch(const Planes& p, Member member, Copy copy) {
  if (p.plane == 1) {
    const Share share(p.channels, member);
    return copy(share.begin, p.start + share.begin, share.end - share.begin);
  }
  const Share share(i64{p.channels} * p.height, member);
  i64 channel = share.begin / p.height, y = share.begin % p.height;
  for (i64 row = share.begin; row < share.end; ++row) {
    copy(row * p.width, p.start + channel * p.plane + y * p.pitch, p.width);
    if (++y == p.height) y = 0, ++channel;
  }
}

Transfer transfer(const Port& port, const Plan& plan, int examples, Member member) {
  const i64 features = static_cast<i64>(port.places.size());
  const Share share(features, member, 16);
  return {port.places.data(), features, share.begin, share.end, examples, plan.group};
}

bool read(const Plan& plan, const float* in, int examples, float* planes, Member member) {
  const Planes& p = plan.input.planes;
  if (plan.group > 1) {
    return plan.kernels->into_lanes(transfer(plan.input, plan, examples, member), in,
                                    planes + p.start);
  }
  each_stretch(p, member, [&](i64 from, i64 to, i64 n) { std::copy_n(in + from, n, planes + to); });
  const Share share(i64{p.channels} * p.height * p.width, member);
  return plan.kernels->is_moderate(in + share.begin, share.end - share.begin);
}

void write(const Plan& plan, const float* planes, int examples, float* out, Member member) {
  const Planes& p = plan.output.planes;
  if (plan.group > 1) {
    return plan.kernels->out_of_lanes(transfer(plan.output, plan, examples, member),
                                      planes + p.start, out);
  }
  each_stretch(p, member,
               [&](i64 to, i64 from, i64 n) { std::copy_n(planes + from, n, out + to); });
}

}  // namespace

void Workspace::Free::operator()(float* memory) const { operator delete(memory, kAlignment); }

void Workspace::reserve(i64 floats) {
  if (floats <= floats_) return;
  *this = Workspace();
  memory_.reset(
      static_cast<float*>(operator new((kPartialFloats + floats) * sizeof(float), kAlignment)));
  floats_ = floats;
}

void Workspace::trim() {
  if (floats_ > kKeptFloats) *this = Workspace();
}

void Workspace::prepare(const Plan& plan) {
  if (std::exchange(plan_, plan.id) == plan.id) return;
  for (const auto& [begin, end] : plan.padded) std::fill(planes() + begin, planes() + end, 0.f);
}

bool run_tile(const Plan& plan, const float* in, int examples, float* out, float* planes,
              float* partial, Member member) {
  meet(member);
  const bool moderate = read(plan, in, examples, planes, member);
  meet(member);
  for (const auto& step : plan.steps) {
    std::visit([&](const auto& s) { run(s, plan, planes, partial, member); }, step);
    meet(member);
  }
  write(plan, planes, examples, out, member);
  return moderate;
}

}  // namespace softleap::sparse
