// The list of rules. A rule's place in it is its index on every back end.
#pragma once

#include "rules/hamiltonian.hpp"
#include "rules/ihl_adam.hpp"
#include "rules/prior.hpp"
#include "rules/stochastic.hpp"

#define SOFTLEAP_FOR_EACH_RULE(X) \
  X(IhlAdam)                      \
  X(SoftThreshold)                \
  X(Lift)                         \
  X(DrawMomentum)                 \
  X(Leapfrog)                     \
  X(Energy)                       \
  X(KeepOrRestore)                \
  X(StochasticStep)               \
  X(Prune)                        \
  X(CountKept)
