// Runs sparse networks with no Python. Each request on standard input is a Request, its layers and
// the input; the reply is the output.
#include <cstdio>

#include "cpu/dispatch.hpp"
#include "sparse/network.hpp"
#include "take.hpp"

using namespace softleap;
using namespace softleap::sparse;

struct Request {
  int layers, group, examples;
  Shape shape;
};

struct Heading {
  Kind kind;
  int input, residual, groups, columns, weights, rows;
  Axis y, x;
  Activation activation;
};

int main() {
  std::printf("%s\n", selected_isa());
  for (Request request; std::fflush(stdout), std::fread(&request, sizeof request, 1, stdin) == 1;) {
    std::vector<Layer> layers;
    for (int i = 0; i < request.layers; ++i) {
      const Heading h = take<Heading>(1).at(0);
      layers.push_back({h.kind, h.input, h.residual, h.y, h.x, h.activation, h.groups, h.columns,
                        take<i64>(h.weights), take<float>(h.weights), take<float>(h.rows)});
    }
    const auto in = take<float>(request.examples * request.shape.size());
    const auto schedule =
        Network(layers).schedule(request.examples, request.shape, 2, request.group);
    std::vector<float> out(request.examples * schedule.value().output.size());
    if (!schedule->run(in.data(), out.data(), 2)) return 1;
    std::fwrite(out.data(), sizeof(float), out.size(), stdout);
  }
}
