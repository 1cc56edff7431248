// Runs kernels with no Python, for machines that are only emulated. Each request on standard input
// is a Request, the settings and the operands; the reply is the operands and the sums.
#include <cstdio>
#include <vector>

#include "cpu/dispatch.hpp"
#include "cpu/driver.hpp"
#include "take.hpp"

using namespace softleap;

struct Request {
  u64 rule, size, step, noise_key, rounding_key, format[kMaxOperands];
};

int main() {
  std::printf("%s\n", selected_isa());
  for (Request request; std::fflush(stdout), std::fread(&request, sizeof request, 1, stdin) == 1;) {
    const Kernel& kernel = kernels()[request.rule];
    const auto settings = take<double>(kernel.settings);
    Segment segment{};
    segment.size = static_cast<i64>(request.size);
    segment.settings = settings.data();
    segment.step = request.step;
    segment.noise_key = request.noise_key;
    segment.rounding_key = request.rounding_key;

    std::vector<char> operands[kMaxOperands];
    for (int k = 0; k < kernel.operands; ++k) {
      segment.format[k] = static_cast<Format>(request.format[k]);
      if (segment.format[k] == Format::kAbsent) continue;
      operands[k] = take<char>(request.size * bytes_of(segment.format[k]));
      segment.data[k] = operands[k].data();
      segment.is_double |= segment.format[k] == Format::kFloat64;
    }
    double sums[kMaxSums];
    run_table(kernel, {segment}, 2, sums);
    for (const auto& operand : operands) std::fwrite(operand.data(), 1, operand.size(), stdout);
    std::fwrite(sums, sizeof(double), kernel.sums, stdout);
  }
}
