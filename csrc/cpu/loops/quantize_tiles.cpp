// Quantizes in two passes: one measures every tile, and one applies the scales.
#include <atomic>
#include <memory>

#include "cpu/loops/convert.h"
#include "cpu/loops/groups.h"
#include "cpu/loops/parallel.h"
#include "cpu/loops/producers.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kPatchRows = 64;

void raise_to(uint32_t& shared, uint32_t value) {
  const std::atomic_ref<uint32_t> target(shared);
  uint32_t seen = target.load(std::memory_order_relaxed);
  while (seen < value && !target.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

// A thread's unit of work: at most a block of columns, of some rows of one band.
struct Patch {
  int64_t band, first_row, end_row, col, count;
};

template <class Format>
class TileQuantizer {
 public:
  TileQuantizer(const Source& source, const Quantization& job, Runtime& runtime)
      : source_(source),
        job_(job),
        runtime_(runtime),
        bands_(job.tiling),
        tiles_(job.tiling.bands(source.rows) * job.scales.groups),
        ranges_(new Range[tiles_]),
        scales_(new Scale[tiles_]) {}

  void run() {
    for_each_patch([&](const Patch& patch) { measure(patch); });
    parallel_for(runtime_, tiles_, 16, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        scales_[tile] = Format::scale(ranges_[tile], job_.options, 1.0f);
        store_scale<Format>(job_, tile / job_.scales.groups, tile % job_.scales.groups, scales_[tile].stored,
                            scales_[tile].offset);
      }
    });
    if constexpr (Format::kHasCodes) for_each_patch([&](const Patch& patch) { apply(patch); });
    const SwizzlePadding padding(job_.scales, source_.rows);
    for (int64_t piece = 0; piece < padding.pieces; ++piece) padding.clear(piece);
  }

 private:
  template <class Body>
  void for_each_patch(Body body) const {
    const int64_t strips = ceil_div(source_.cols, kBlock);
    const int64_t height = at_most(job_.tiling.tile_rows, kPatchRows);
    const int64_t slabs = ceil_div(job_.tiling.tile_rows, height);
    const int64_t patches = job_.tiling.bands(source_.rows) * slabs * strips;
    parallel_for(runtime_, patches, height * at_most(kBlock, source_.cols), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t band = index / strips / slabs, col = index % strips * kBlock;
        const Bands::Span span = bands_.span(band);
        const int64_t first_row = span.first_row + index / strips % slabs * height;
        body(Patch{band, first_row, at_most(first_row + height, span.first_row + span.rows), col,
                   at_most(kBlock, source_.cols - col)});
      }
    });
  }

  // Calls body(tile, begin, end) on the patch's columns in each tile.
  template <class Body>
  void for_each_tile(const Patch& patch, Body body) const {
    const int64_t width = job_.tiling.tile_cols;
    for (int64_t begin = 0, group = patch.col / width; begin < patch.count; ++group) {
      const int64_t end = at_most((group + 1) * width - patch.col, patch.count);
      body(patch.band * job_.scales.groups + group, begin, end);
      begin = end;
    }
  }

  void measure(const Patch& patch) const {
    Block values;
    alignas(kCacheLine) uint32_t above[kBlock] = {}, below[kBlock] = {};
    for (int64_t row = patch.first_row; row < patch.end_row; ++row) {
      RowProducer(source_, row).produce(patch.col, patch.count, values);
      for (int64_t i = 0; i < patch.count; ++i) {
        const Range range = range_of<Format>(values + i, 1);
        above[i] = at_least(above[i], range.above);
        if constexpr (Format::Rule::kHasOffset) below[i] = at_least(below[i], range.below);
      }
    }
    for_each_tile(patch, [&](int64_t tile, int64_t begin, int64_t end) {
      Range range;
      for (int64_t i = begin; i < end; ++i) range.merge({above[i], below[i]});
      raise_to(ranges_[tile].above, range.above);
      raise_to(ranges_[tile].below, range.below);
    });
  }

  void apply(const Patch& patch) const {
    Block values;
    Scales<Format, kBlock> of_columns;
    for_each_tile(patch, [&](int64_t tile, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) of_columns.set(i, scales_[tile]);
    });
    for (int64_t row = patch.first_row; row < patch.end_row; ++row) {
      RowProducer(source_, row).produce(patch.col, patch.count, values);
      for (int64_t i = 0; i < patch.count; ++i) values[i] = of_columns.apply(i, values[i]);
      apply_clamp(values, patch.count, job_.options);
      narrow(Format::Element::kId, values, patch.count, job_.codes.data + row * job_.codes.stride, patch.col);
    }
  }

  const Source& source_;
  const Quantization& job_;
  Runtime& runtime_;
  Bands bands_;
  int64_t tiles_;
  std::unique_ptr<Range[]> ranges_;
  std::unique_ptr<Scale[]> scales_;
};

}  // namespace

void quantize_in_two_passes(const Source& source, const Quantization& job, Runtime& runtime) {
  select(AllFormats{}, job.format,
         [&]<class Format>(Format) { TileQuantizer<Format>(source, job, runtime).run(); });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
