// Which CTA takes which part of the GEMM. Persistent CTAs take the first tiles whole, in turns. The rest
// would leave multiprocessors idle, so they are split by stream-K: their K tiles are laid end to end and cut
// into equal shares. A CTA leaves float32 partial sums for each tile in its share, and a second kernel adds
// them in the CTAs' order.
#pragma once

#include "cuda/gemm/sorted_slots.h"
#include "quantops/divider.h"

namespace quantops::cuda::gemm::sm90 {

// Tiles are numbered along M first, so that CTAs which run together share weights. A unit is one K tile of a
// split tile.
struct Schedule {
  uint32_t m, n, k;
  uint32_t tile_m, m_tiles, n_tiles, k_tiles;
  // The rows of x that a tile loads. TMA is slow to fill in zeros, so M is cut into equal parts, which may
  // leave a tile's last rows stale. Those reach only accumulators that are not stored.
  uint32_t box_m;
  uint32_t ctas, whole_tiles;
  uint32_t split_ctas, split_units;  // the first of these is at least 1
  uint32_t stages;
  Divider32 by_m_tiles, by_n_tiles, by_k_tiles, by_split_ctas, by_split_units;
  // In a grouped GEMM, the M tiles are these, and x is in their order. Tiles are numbered along N first, and
  // none is split.
  SortedSlots sorted;

  QUANTOPS_INLINE bool is_grouped() const { return sorted.tiles != nullptr; }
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

  uint32_t expert;
  uint32_t first_m, end_m, n_tile;
  uint32_t first_k_tile, end_k_tile;
  uint32_t partial;  // which partial sum it makes, or kWhole
};

QUANTOPS_INLINE Work whole_tile(const Schedule& schedule, uint32_t tile) {
  if (schedule.is_grouped()) {
    const uint32_t m_tile = schedule.by_n_tiles.divide(tile);
    const ExpertTile rows = schedule.sorted.tiles[m_tile];
    return {rows.expert,      rows.first,  rows.first + rows.count, tile - m_tile * schedule.n_tiles, 0,
            schedule.k_tiles, Work::kWhole};
  }
  const uint32_t n_tile = schedule.by_m_tiles.divide(tile);
  const uint32_t first_m = (tile - n_tile * schedule.m_tiles) * schedule.box_m;
  return {0,           first_m, at_most(first_m + schedule.box_m, schedule.m), n_tile, 0, schedule.k_tiles,
          Work::kWhole};
}

// Walks through one CTA's work.
class TileScheduler {
 public:
  QUANTOPS_INLINE TileScheduler(const Schedule& schedule, uint32_t cta)
      : schedule_(schedule),
        cta_(cta),
        tile_(cta),
        whole_tiles_(schedule.is_grouped() ? schedule.sorted.totals->live_tiles * schedule.n_tiles
                                           : schedule.whole_tiles),
        unit_(schedule.first_unit(cta)),
        end_unit_(schedule.first_unit(cta + 1)) {}

  QUANTOPS_INLINE bool has_work() const { return tile_ < whole_tiles_ || unit_ < end_unit_; }

  QUANTOPS_INLINE Work take() {
    if (tile_ < whole_tiles_) {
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
  uint32_t cta_, tile_, whole_tiles_, unit_, end_unit_;
};

}  // namespace quantops::cuda::gemm::sm90
