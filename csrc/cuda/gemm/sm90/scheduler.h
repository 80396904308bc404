// Which CTA takes which part of the GEMM. Persistent CTAs take the first tiles whole, in turns. The rest
// would leave multiprocessors idle, so they are split by stream-K: their K tiles are laid end to end and cut
// into equal shares. A CTA leaves float32 partial sums for each tile in its share, and a second kernel adds
// them in the CTAs' order.
#pragma once

#include "quantops/divider.h"

namespace quantops::cuda::gemm::sm90 {

// Tiles are numbered along M first, so that CTAs which run together share weights. A unit is one K tile of a
// split tile.
struct Schedule {
  uint32_t m, n, k;
  uint32_t m_tiles, k_tiles;
  uint32_t ctas, whole_tiles;
  uint32_t split_ctas, split_units;  // the first of these is at least 1
  uint32_t stages;
  Divider32 by_m_tiles, by_k_tiles, by_split_ctas, by_split_units;

  QUANTOPS_INLINE uint32_t first_unit(uint32_t cta) const {
    return by_split_ctas.divide(at_most(cta, split_ctas) * split_units);
  }
  QUANTOPS_INLINE uint32_t cta_of(uint32_t unit) const {
    return by_split_units.divide((unit + 1) * split_ctas - 1);
  }
  // No two pairs of a CTA and a split tile in its share have the same sum.
  static QUANTOPS_INLINE uint32_t partial_of(uint32_t cta, uint32_t split_tile) { return cta + split_tile; }
};

// A range of K tiles of one output tile.
struct Work {
  static constexpr uint32_t kWhole = ~0u;

  uint32_t m_tile, n_tile;
  uint32_t first_k_tile, end_k_tile;
  uint32_t partial;  // which partial sum it makes, or kWhole
};

QUANTOPS_INLINE Work whole_tile(const Schedule& schedule, uint32_t tile) {
  const uint32_t n_tile = schedule.by_m_tiles.divide(tile);
  return {tile - n_tile * schedule.m_tiles, n_tile, 0, schedule.k_tiles, Work::kWhole};
}

// Walks through one CTA's work.
class TileScheduler {
 public:
  QUANTOPS_INLINE TileScheduler(const Schedule& schedule, uint32_t cta)
      : schedule_(schedule),
        cta_(cta),
        tile_(cta),
        unit_(schedule.first_unit(cta)),
        end_unit_(schedule.first_unit(cta + 1)) {}

  QUANTOPS_INLINE bool has_work() const { return tile_ < schedule_.whole_tiles || unit_ < end_unit_; }

  QUANTOPS_INLINE Work take() {
    if (tile_ < schedule_.whole_tiles) {
      tile_ += schedule_.ctas;
      return whole_tile(schedule_, tile_ - schedule_.ctas);
    }
    const uint32_t split_tile = schedule_.by_k_tiles.divide(unit_), start = split_tile * schedule_.k_tiles;
    Work work = whole_tile(schedule_, schedule_.whole_tiles + split_tile);
    work.first_k_tile = unit_ - start;
    work.end_k_tile = at_most(end_unit_ - start, schedule_.k_tiles);
    work.partial = Schedule::partial_of(cta_, split_tile);
    unit_ = start + work.end_k_tile;
    return work;
  }

 private:
  const Schedule& schedule_;
  uint32_t cta_, tile_, unit_, end_unit_;
};

}  // namespace quantops::cuda::gemm::sm90
