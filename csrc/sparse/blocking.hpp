// Cuts a product into pieces that fit: its places into registers, its columns into the cache.
#pragma once

#include "sparse/plan.hpp"

namespace softleap::sparse {

// Sets the patches and the mask. `shape` is the product's, before any pooling.
void cut_places(Product& product, Shape shape, const Kernels& kernels, int group);

// Sets the panels, rows and terms. A tap's channel is now a plane of the input, and its y and x
// count from the output's pixel.
void cut_columns(Product& product, const LiveLayer& live, const Kernels& kernels, int group);

}  // namespace softleap::sparse
