// Neighbour sampling on the host. fastfagcn/sampling/ checks every argument first.
// No result depends on the number of threads.
#pragma once
#include "sort_edges.h"

namespace fastfagcn::cpu {

// Some of a graph's edges. Each one but a loop has two ends: it puts either node in the other's row.
struct EdgeBlock {
  const int32_t *sources, *targets;
  int64_t count;
};

// Row r is neighbors[starts[r]] and the lengths[r] - 1 entries after it.
struct Rows {
  int32_t* neighbors;
  const int64_t* starts;
  int32_t* lengths;
  int64_t count;
};

// Advances cursors[row] once for each end in rows [first, last). Given `neighbors`, it stores the ends there
// too.
void place_ends(EdgeBlock edges, int32_t first, int32_t last, int64_t* cursors, int32_t* neighbors,
                int threads);

// Row r ends at starts[r + 1] here. Keeps the first of its repeated neighbours, and sets its length.
void drop_repeats(Rows rows, int32_t num_nodes, int threads);

// Fills drawn[slots[r]] up to drawn[slots[r + 1]] with a uniform sample of row r, without replacement.
// The sample depends on the seed and on nodes[r] alone.
void draw_neighbors(Rows rows, const int32_t* nodes, uint64_t seed, const int64_t* slots, int32_t* drawn,
                    int threads);

// Replaces each id by its position in `nodes`, which begins with `known` entries and gains the new ids in
// order of appearance, up to `capacity`. Returns the new length.
int32_t relabel(int32_t* ids, int64_t count, int32_t* nodes, int32_t known, int32_t capacity);

// The rows of `to` come out sorted, whether or not those of `from` are. With no `from.edge_ids`, an edge's id
// is its place. Returns the length of the longest new row.
int32_t transpose(Csr from, int32_t rows, int32_t columns, Csr to);

}  // namespace fastfagcn::cpu
