// Chooses the rows of a tile, and how many blocks share one, by estimating the time of each choice.
// The times are microseconds, fitted to measurements of int4 on an H100.
#pragma once

#include <initializer_list>

#include "linear/hopper/op.h"

namespace dsops::hopper {

constexpr int kTileRows[] = {8,   16,  32,  64,  96,  128, 144, 160, 176,
                             192, 208, 224, 240, 256, 272, 288, 304, 320};

// Each size is another kernel in the package, so only int4 has them all. With codes of 8 bits, too
// few stages of 320 rows would fit.
constexpr bool has_tile(Format format, int tile_rows) {
  if (format == kInt4 || tile_rows <= 128) return true;
  return tile_rows <= 256 && tile_rows % 32 == 0;
}

struct Problem {
  Format format;
  i64 rows, features, width;
  Experts experts;
  bool is_gated;
  i64 scratch_size;
  bool has_long_groups;  // of a multiple of 128 columns, with no offsets
};

struct Tiling {
  int tile_rows, cluster_size;
  SecondHalf second_half;
  bool hands_over;  // see for_each_tile

  // A block of a split tile takes only that one.
  int parts() const { return second_half == kMoreColumns ? 2 * cluster_size : cluster_size; }
};

// The rows are shared out evenly, because a copy that reaches far past the last row is slow.
inline i64 chunk_rows(const Problem& problem, int tile_rows) {
  if (problem.experts.are_scattered(problem.rows)) return 1;
  return ceil_div(problem.rows, ceil_div(problem.rows, tile_rows));
}

// Sorted experts' rows cut a chunk into several runs, and each run is multiplied as a whole tile.
inline bool has_runs(const Problem& problem) {
  return problem.experts.of_row && !problem.experts.are_scattered(problem.rows);
}

inline i64 feature_tiles(const Problem& problem, const Tiling& tiling) {
  return ceil_div(problem.features,
                  tiling.second_half == kMoreFeatures ? kTileFeatures : kHalfFeatures);
}

inline i64 steps(const Problem& problem, const Tiling& tiling) {
  const int columns = step_columns(problem.format, tiling.tile_rows);
  return ceil_div(problem.width, tiling.second_half == kMoreColumns ? 2 * columns : columns);
}

inline i64 tiles(const Problem& problem, const Tiling& tiling) {
  return ceil_div(problem.rows, chunk_rows(problem, tiling.tile_rows)) *
         feature_tiles(problem, tiling);
}

inline bool is_possible_to_hand_over(const Problem& problem, const Tiling& tiling, int blocks) {
  return can_hand_over(tiling.tile_rows) && tiling.parts() == 1 && !problem.experts.of_row &&
         tiles(problem, tiling) > blocks &&
         problem.scratch_size >= HandOver::size(blocks, tiling.tile_rows);
}

// `at_once` is how many of its clusters the GPU runs at the same time.
inline bool is_possible(const Problem& problem, const Tiling& tiling, int at_once) {
  if (at_once == 0) return false;
  if (tiling.hands_over && !is_possible_to_hand_over(problem, tiling, at_once)) return false;
  if (problem.is_gated != (tiling.second_half == kUpWeight)) return false;
  if (tiling.second_half != kMoreFeatures && !has_few_rows(tiling.tile_rows)) return false;
  return tiling.cluster_size <= steps(problem, tiling) &&
         tiling.parts() <= (has_runs(problem) ? 1 : kMostParts);
}

inline double estimated_time(const Problem& problem, const Tiling& tiling, int at_once) {
  const int rows = tiling.tile_rows;
  const i64 chunks = ceil_div(problem.rows, chunk_rows(problem, rows));
  const double runs_in_chunk = has_runs(problem) ? 1 + double(problem.experts.count) / chunks : 1;
  const i64 count = tiles(problem, tiling);
  const double waves = tiling.hands_over ? double(count) / at_once : ceil_div(count, at_once);
  const i64 own_columns =
      ceil_div(steps(problem, tiling), tiling.cluster_size) * step_columns(problem.format, rows);

  // Decoding hardly overlaps the products, so their times add.
  const double each_column = 0.0027 + 0.000028 * rows;
  const double writing = 0.3 + 0.006 * rows;
  double adding = tiling.parts() == 1 ? 0 : 0.8 + 0.015 * rows;
  // Adding is slower than that when a large tile is split over many blocks.
  if (tiling.parts() > 4 && rows > 128) adding += 0.6;
  const double starts = tiling.parts() == 1 ? 1 : waves;
  const double handing_over = tiling.hands_over ? 2 + 0.025 * rows : 0;
  return 2.5 * starts + handing_over +
         waves * runs_in_chunk * (own_columns * each_column + writing + adding);
}

// It starts about 2 us sooner. That decides for a few rows of a small layer, if the layer has
// enough features to fill the GPU with its blocks. In long int4 groups it also has less to decode,
// as it scales the sums and not the weights.
//
// Timed alone, it also wins by 5% for one row of 14336 -> 4096 in long groups. But a whole 8B model
// then decodes 5% slower, so check a change to this rule with `benchmarks.models graph`.
inline bool is_portable_kernel_faster(const Problem& problem) {
  const i64 weights = problem.features * problem.width;
  if (weights > 1 << 25 || problem.experts.of_row || problem.is_gated) return false;
  if (problem.format == kInt4 && problem.has_long_groups) {
    return problem.rows <= (weights <= 1 << 22 ? 16 : 8);
  }
  return problem.rows <= 8 && problem.features >= 3072;
}

// Calls clusters_at_once(size).
template <class ClustersAtOnce>
Tiling best_tiling(const Problem& problem, ClustersAtOnce clusters_at_once) {
  Tiling best{};
  double least_time = 1e300;
  for (int cluster_size = 1; cluster_size <= kMostParts; ++cluster_size) {
    const int at_once = clusters_at_once(cluster_size);
    for (const int tile_rows : kTileRows) {
      if (!has_tile(problem.format, tile_rows)) continue;
      for (const SecondHalf second_half : {kMoreFeatures, kMoreColumns, kUpWeight}) {
        for (const bool hands_over : {false, true}) {
          const Tiling tiling{tile_rows, cluster_size, second_half, hands_over};
          if (!is_possible(problem, tiling, at_once)) continue;
          const double time = estimated_time(problem, tiling, at_once);
          if (time < least_time) best = tiling, least_time = time;
        }
      }
      if (tile_rows >= problem.rows) break;
    }
  }
  return best;
}

}  // namespace dsops::hopper
