// Quantizes plain loads in two passes: one measures every tile, and one applies the scales.
#include <array>
#include <atomic>
#include <memory>

#include "cpu/loops/groups.h"
#include "cpu/loops/parallel.h"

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
  }

 private:
  using Element = typename Format::Element;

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

  // Calls body(row, stream) on the patch's part of each row.
  template <class Body>
  void for_each_row(const Patch& patch, Body body) const {
    select(FloatTypes{}, source_.dtype, [&]<class Type>(Type) {
      for (int64_t row = patch.first_row; row < patch.end_row; ++row)
        body(row, Stream<Type>(source_.x.at<Type>(row, 0), patch.col));
    });
  }

  void measure(const Patch& patch) const {
    Words aboves[kBlock / kLanes] = {}, belows[kBlock / kLanes] = {};
    for_each_row(patch, [&](int64_t, auto x) {
      for_each_vector(patch.count, [&, x](uint64_t i, auto lanes) {
        widen_ranges<Format>(aboves[i / kLanes], belows[i / kLanes], x.read(i, lanes));
      });
    });
    const auto above = std::bit_cast<std::array<uint32_t, kBlock>>(aboves);
    const auto below = std::bit_cast<std::array<uint32_t, kBlock>>(belows);
    for_each_tile(patch, [&](int64_t tile, int64_t begin, int64_t end) {
      Range range;
      for (int64_t i = begin; i < end; ++i) range.merge({above[i], below[i]});
      raise_to(ranges_[tile].above, range.above);
      raise_to(ranges_[tile].below, range.below);
    });
  }

  void apply(const Patch& patch) const {
    Scales<Format, kBlock> of_columns;
    for_each_tile(patch, [&](int64_t tile, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) of_columns.set(i, scales_[tile]);
    });
    // Lanes past the end give zeros, for the spare nibble of an odd FP4 row.
    for (int64_t i = patch.count; i % kLanes != 0; ++i) of_columns.set(i, {1, 0, false});
    const ScaleOptions options = job_.options;
    for_each_row(patch, [&](int64_t row, auto x) {
      const Stream<Element> codes(job_.codes.at<Element>(row, 0), patch.col);
      for_each_vector(patch.count, [&, x, codes, options](int64_t i, auto lanes) {
        const Floats values = x.read(i, lanes);
        Floats quotients =
            from_lanes<Floats>([&](int lane) { return of_columns.apply(i + lane, values[lane]); });
        if (options.clamps)
          quotients = from_lanes<Floats>(
              [&](int lane) { return clamp(quotients[lane], options.qmin, options.qmax); });
        codes.write(i, lanes, quotients);
      });
    });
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
