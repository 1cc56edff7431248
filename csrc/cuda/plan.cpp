#include "cuda/plan.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

// Only the rules' constructors run here. They derive in float64, once for each segment, the
// coefficients that every GPU thread would otherwise have to.
#define SOFTLEAP_INLINE inline

namespace softleap {
namespace {

template <class V>
V splat(double value) {
  return static_cast<V>(value);
}

}  // namespace
}  // namespace softleap

#include "rules/all.hpp"

namespace softleap {
namespace {

// A launch copies all of its argument, however little is used. The larger size is CUDA's limit.
constexpr int kShortBytes = 4096, kLongBytes = 32764;

constexpr const char* kFormatNames[] = {"kAbsent", "kFloat32", "kFloat64", "kBFloat16", "kFloat16"};

// Segments that one compiled variant can take.
struct Kind {
  bool is_double;
  Format format[kMaxOperands];
  std::vector<int> places;

  bool admits(const Segment& segment) const {
    const auto agree = [](Format a, Format b) {
      return a == b || a == Format::kAbsent || b == Format::kAbsent;
    };
    return is_double == segment.is_double &&
           std::equal(format, format + kMaxOperands, segment.format, agree);
  }

  void add(const Segment& segment, int place) {
    for (int k = 0; k < kMaxOperands; ++k) format[k] = std::max(format[k], segment.format[k]);
    places.push_back(place);
  }
};

std::vector<Kind> sort_into_kinds(const std::vector<Segment>& table) {
  std::vector<Kind> kinds;
  for (int place = 0; place < static_cast<int>(table.size()); ++place) {
    const Segment& segment = table[place];
    auto kind = std::find_if(kinds.begin(), kinds.end(),
                             [&](const Kind& known) { return known.admits(segment); });
    if (kind == kinds.end()) kind = kinds.insert(kind, Kind{segment.is_double, {}, {}});
    kind->add(segment, place);
  }
  return kinds;
}

std::string variant_of(const char* rule, const Kind& kind, int operands, int bytes, int capacity) {
  std::string variant = rule;
  variant += kind.is_double ? ", double, " : ", float, ";
  variant += std::to_string(bytes) + ", " + std::to_string(capacity);
  for (int k = 0; k < operands; ++k) {
    variant.append(", Format::").append(kFormatNames[static_cast<int>(kind.format[k])]);
  }
  return variant;
}

template <class R>
Entry<R> entry_of(const Segment& segment, int first_tile, int place) {
  const R rule(*reinterpret_cast<const typename R::Settings*>(segment.settings),
               static_cast<double>(segment.step));
  Entry<R> entry{{},         segment.size, segment.step, segment.noise_key, segment.rounding_key,
                 first_tile, place,        rule};
  std::copy_n(segment.data, static_cast<int>(R::kOperands), entry.data);
  return entry;
}

template <class R>
void pack(const char* rule, const Kind& kind, const std::vector<Segment>& table,
          std::vector<Launch>& launches) {
  constexpr int kHeaderBytes = sizeof(Header), kEntryBytes = sizeof(Entry<R>);
  constexpr int kFew = (kShortBytes - kHeaderBytes) / kEntryBytes;
  constexpr int kMany = (kLongBytes - kHeaderBytes) / kEntryBytes;
  static_assert(sizeof(Arguments<R, 1>) == kHeaderBytes + kEntryBytes);

  const int count = static_cast<int>(kind.places.size()), capacity = count <= kFew ? kFew : kMany;
  for (int first = 0; first < count; first += capacity) {
    Launch launch{variant_of(rule, kind, R::kOperands, kEntryBytes, capacity),
                  std::min(capacity, count - first), 0,
                  std::vector<u64>((kHeaderBytes + capacity * kEntryBytes) / sizeof(u64))};
    char* bytes = reinterpret_cast<char*>(launch.arguments.data());
    launch.direct_sums(nullptr, nullptr);
    for (int i = 0; i < launch.entries; ++i) {
      const int place = kind.places[first + i];
      const Entry<R> entry = entry_of<R>(table[place], launch.tiles, place);
      std::memcpy(bytes + kHeaderBytes + i * kEntryBytes, &entry, kEntryBytes);
      launch.tiles += static_cast<int>((entry.size + kTile - 1) / kTile);
    }
    launches.push_back(std::move(launch));
  }
}

struct Packer {
  const char* rule;
  decltype(&pack<IhlAdam<float>>) floats, doubles;
};

#define SOFTLEAP_PACKER(AnyRule) {#AnyRule, pack<AnyRule<float>>, pack<AnyRule<double>>},
constexpr Packer kPackers[] = {SOFTLEAP_FOR_EACH_RULE(SOFTLEAP_PACKER)};

}  // namespace

void Launch::direct_sums(double* sums, double* partials) {
  const Header header{sums, partials, entries};
  std::memcpy(arguments.data(), &header, sizeof header);
}

std::vector<Launch> plan_launches(int rule, const std::vector<Segment>& table) {
  const Packer& packer = kPackers[rule];
  std::vector<Launch> launches;
  for (const Kind& kind : sort_into_kinds(table)) {
    (kind.is_double ? packer.doubles : packer.floats)(packer.rule, kind, table, launches);
  }
  return launches;
}

}  // namespace softleap
