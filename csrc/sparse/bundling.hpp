// Arranges a product at one place with its rows in the lanes.
#pragma once

#include "sparse/plan.hpp"

namespace softleap::sparse {

// Replaces the product's terms with bundles, unless too many of their lanes would be idle.
void bundle_rows(Product& product, const Kernels& kernels);

}  // namespace softleap::sparse
