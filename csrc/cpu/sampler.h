// Neighbour sampling on the host. fastfagcn/sampling/ checks every argument first.
// No result depends on the number of threads.
#pragma once
#include "sort_edges.h"

namespace fastfagcn::cpu {

// Some of a graph's edges, numbered from `first_id`. An edge's end puts its source in its target's row. With
// `both_ways` it has a second end, which puts its target in its source's row.
struct EdgeBlock {
  const int32_t *sources, *targets;
  int64_t count, first_id;
  bool both_ways, keeps_loops;
};

// Row r is neighbors[starts[r]] and the lengths[r] - 1 entries after it. `edge_ids`, unless it is null, has
// the id of each entry's edge in the same place.
struct Rows {
  int32_t *neighbors, *edge_ids;
  const int64_t* starts;
  int32_t* lengths;
  int64_t count;
};

// Advances cursors[row] once for each end in rows [first, last). It stores the ends and their edges' ids
// there too, in those of the two arrays that are not null.
void place_ends(EdgeBlock edges, int32_t first, int32_t last, int64_t* cursors, int32_t* neighbors,
                int32_t* edge_ids, int threads);

// Row r ends at starts[r + 1] here, and has no ids. Keeps the first of its repeated neighbours, and sets its
// length.
void drop_repeats(Rows rows, int32_t num_nodes, int threads);

// Shortens rows with ids by the neighbours that the ascending `pairs` name, each as row * 2^32 + neighbour.
void drop_pairs(Rows rows, const int64_t* pairs, int64_t count);

// Fills each row of `drawn`, whose starts end with their total, with a uniform sample of that row of `rows`.
// The sample depends on the seed and on streams[r] alone, or without `streams` on r.
void draw_neighbors(Rows rows, const int32_t* streams, uint64_t seed, bool replace, Rows drawn, int threads);

// Replaces each id by its position in `nodes`, which begins with `known` entries and gains the new ids in
// order of appearance, up to `capacity`. Returns the new length.
int32_t relabel(int32_t* ids, int64_t count, int32_t* nodes, int32_t known, int32_t capacity);

// The rows of `to` come out sorted, whether or not those of `from` are. With no `from.edge_ids`, an edge's id
// is its place. Returns the length of the longest new row.
int32_t transpose(Csr from, int32_t rows, int32_t columns, Csr to);

}  // namespace fastfagcn::cpu
