// Chooses the rows of a tile, and how many blocks share one, by estimating the time of each choice.
// The times are microseconds, fitted to measurements of int4 on an H100.
#pragma once

#include <algorithm>

#include "linear/hopper/op.h"

namespace dsops::hopper {

constexpr int kTileRows[] = {8, 16, 32, 64, 96, 128, 160, 192, 224, 256};

struct Problem {
  Format format;
  i64 rows, features, width;
  Experts experts;
};

struct Tiling {
  int tile_rows, cluster_size;
  double time;
};

inline i64 chunk_rows(const Problem& problem, int tile_rows) {
  return problem.experts.are_scattered(problem.rows) ? 1 : tile_rows;
}

// Sorted experts' rows cut a chunk into several runs, and each run is multiplied as a whole tile.
inline bool has_runs(const Problem& problem) {
  return problem.experts.of_row && !problem.experts.are_scattered(problem.rows);
}

// `at_once` is how many clusters of this size the GPU runs at the same time.
inline double estimated_time(const Problem& problem, int tile_rows, int cluster_size, int at_once) {
  const i64 chunks = ceil_div(problem.rows, chunk_rows(problem, tile_rows));
  const double runs_in_chunk = has_runs(problem) ? 1 + double(problem.experts.count) / chunks : 1;
  const i64 waves = ceil_div(chunks * ceil_div(problem.features, kTileFeatures), at_once);
  const int columns = step_columns(problem.format, tile_rows);
  const i64 own_columns = ceil_div(ceil_div(problem.width, columns), cluster_size) * columns;

  // Decoding is the limit for few rows, and hardly overlaps the products for more.
  const double each_column = std::max(0.0029, 0.0021 + 0.000031 * tile_rows);
  const double writing = 0.3 + 0.006 * tile_rows;
  // A cluster takes only one tile, so it also starts and ends for each.
  const double adding = cluster_size == 1 ? 0 : 0.8 + 0.015 * tile_rows + 2.5 * (waves - 1) / waves;
  return 2.8 + waves * runs_in_chunk * (own_columns * each_column + writing + adding);
}

// Calls clusters_at_once(size).
template <class ClustersAtOnce>
Tiling best_tiling(const Problem& problem, ClustersAtOnce clusters_at_once) {
  Tiling best{0, 0, 1e300};
  for (int cluster_size = 1; cluster_size <= (has_runs(problem) ? 1 : kMostInCluster);
       ++cluster_size) {
    const int at_once = clusters_at_once(cluster_size);
    for (const int tile_rows : kTileRows) {
      const i64 steps = ceil_div(problem.width, step_columns(problem.format, tile_rows));
      if (at_once == 0 || cluster_size > steps) continue;
      const double time = estimated_time(problem, tile_rows, cluster_size, at_once);
      if (time < best.time) best = {tile_rows, cluster_size, time};
    }
  }
  return best;
}

// The portable kernel spreads a few rows over more multiprocessors, if there are enough features.
inline bool is_portable_kernel_faster(const Problem& problem, const Tiling& tiling) {
  const double weights = double(std::max<i64>(problem.features, 4096)) * problem.width;
  return problem.rows <= 8 && !problem.experts.of_row && 3.5 + 0.23e-6 * weights < tiling.time;
}

}  // namespace dsops::hopper
