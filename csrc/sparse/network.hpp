// A run of layers, with the plans that recent inputs have needed.
#pragma once

#include <deque>

#include "sparse/schedule.hpp"

namespace softleap::sparse {

// One thread at a time may use a network. Its schedules need it no further.
class Network {
 public:
  explicit Network(std::vector<Layer> layers);  // checks them

  // Nothing if the layers do not take this input. `threads` is how many are likely to run it, and
  // changes no bit of the result. A `group` other than 0 asks for tiles of about that size.
  std::optional<Schedule> schedule(i64 examples, Shape input, int threads, int group);

 private:
  struct Tile {
    int group;
    double cycles;
    std::shared_ptr<const Plan> plan;  // made when first needed
  };

  // What is known for one shape of input, on one instruction set.
  struct Sized {
    const Kernels* kernels;
    std::vector<Shape> shapes;
    std::vector<Tile> tiles;  // by rising group
  };

  Sized* sized(Shape input, std::vector<LiveLayer>& live);

  std::vector<Layer> layers_;
  std::deque<Sized> recent_;
};

}  // namespace softleap::sparse
