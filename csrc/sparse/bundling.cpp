#include "sparse/bundling.hpp"

#include <algorithm>
#include <climits>

namespace softleap::sparse {
namespace {

constexpr size_t kMostLanesPerTerm = 5;  // beyond this, scalars are faster

// Adds rounds until the rows have no terms left. An idle lane multiplies 0 by an input that some
// row reads, since the rest of a window may hold anything.
void add_bundle(BundledRows& made, std::vector<Row> rows, const std::vector<Term>& terms,
                const Kernels& kernels) {
  const size_t lanes = kernels.lanes;
  const int alignment = kernels.window > kernels.lanes ? kernels.lanes : 1;
  for (int lowest = 0;;) {
    int next = INT_MAX;
    for (const Row& row : rows) {
      if (row.begin < row.end) next = std::min(next, terms[row.begin].offset);
    }
    const size_t round = made.windows.size() % kRounds;
    if (next == INT_MAX && round == 0) break;
    if (next != INT_MAX) lowest = next;
    const int window = lowest - lowest % alignment;
    made.windows.push_back(window);
    made.weights.resize(made.weights.size() + lanes);
    if (round == 0) made.choices.resize(made.choices.size() + lanes);
    for (size_t lane = 0; lane < lanes; ++lane) {
      Term term{lowest, 0};
      if (lane < rows.size() && rows[lane].begin < rows[lane].end &&
          terms[rows[lane].begin].offset < window + kernels.window) {
        term = terms[rows[lane].begin++];
      }
      made.weights[made.weights.size() - lanes + lane] = term.weight;
      made.choices[made.choices.size() - lanes + lane] |= (term.offset - window) << 8 * round;
    }
  }
  made.turns.push_back(static_cast<int>(made.windows.size() / kRounds));
}

}  // namespace

void bundle_rows(Product& product, const Kernels& kernels) {
  if (kernels.window == 0) return;
  // Rows of about the same length keep each other's lanes busy.
  std::vector<Row> rows = product.rows;
  std::stable_sort(rows.begin(), rows.end(),
                   [](const Row& a, const Row& b) { return a.end - a.begin > b.end - b.begin; });
  const size_t lanes = kernels.lanes,
               most_rounds = product.terms.size() * kMostLanesPerTerm / lanes;
  BundledRows made;
  made.turns.push_back(0);
  for (size_t first = 0; first < rows.size(); first += lanes) {
    add_bundle(made, {&rows[first], rows.data() + std::min(first + lanes, rows.size())},
               product.terms, kernels);
    if (made.windows.size() > most_rounds) return;
  }
  for (const Row& row : rows) made.bias.push_back(row.bias);
  made.bias.resize(rows.size() + lanes);
  product.bundled = std::move(made);
  product.rows = std::move(rows);
  product.terms = std::vector<Term>();
}

}  // namespace softleap::sparse
