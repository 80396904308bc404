// Quantizes plain loads under scales that cover tiles. Small tiles are measured and quantized while they are
// in cache. Larger ones take two passes, with their ranges in scratch between them.
#include <algorithm>
#include <atomic>
#include <memory>

#include "cpu/loops/groups.h"
#include "cpu/loops/parallel.h"

namespace quantops::cpu::QUANTOPS_ISA {
namespace {

constexpr int64_t kPatchRows = 128;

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
  TileQuantizer(const Job& job, const Rows& x, const sinks::Quantize& sink, Runtime& runtime)
      : job_(job),
        x_(x),
        sink_(sink),
        runtime_(runtime),
        bands_(sink.tiling),
        tile_cols_(sink.tiling.group_size(job.cols)),
        abreast_(rows_abreast()) {}

  void run() const {
    // Four-bit codes of odd tiles share bytes, so such tiles are taken in pairs.
    const int64_t step = Element::kBits == 4 && tile_cols_ % 2 != 0 ? 2 * tile_cols_ : tile_cols_;
    if (sink_.tiling.tile_rows > kPatchRows * abreast_ || step > kBlock) return run_in_two_passes();
    for_each_patch(kBlock / step * step, [&](const Patch& patch) {
      ColumnScales scales;
      const ScaleWriter<Format> writer(sink_);
      measure(patch, [&](int64_t group, int64_t begin, int64_t end, Range range) {
        const Scale scale = Format::scale(range, sink_.options, 1.0f);
        writer.write(patch.band, group, scale.stored, scale.zero_point);
        set(scales, patch, begin, end, scale);
      });
      apply(patch, scales);
    });
  }

 private:
  using Element = typename Format::Element;
  using ColumnScales = Scales<Format, kBlock>;

  // Narrow rows that are adjacent in memory are taken several abreast, to fill the vectors.
  int64_t rows_abreast() const {
    const bool are_adjacent = x_.is_dense() && x_.stride == job_.cols * bytes_of(job_.dtype) &&
                              sink_.codes.is_dense() && 8 * sink_.codes.stride == job_.cols * Element::kBits;
    if (!are_adjacent || job_.cols >= 4 * kLanes) return 1;
    return clamp<int64_t>(sink_.tiling.tile_rows / 16, 1, kBlock / job_.cols);
  }

  void run_in_two_passes() const {
    const int64_t groups = sink_.scales.groups, tiles = sink_.tiling.bands(job_.rows) * groups;
    auto* ranges = static_cast<Range*>(runtime_.scratch(tiles * sizeof(Range)));
    auto* of_tiles = static_cast<Scale*>(runtime_.scratch(tiles * sizeof(Scale)));
    std::uninitialized_value_construct_n(ranges, tiles);
    for_each_patch(kBlock, [&](const Patch& patch) {
      measure(patch, [&](int64_t group, int64_t, int64_t, Range range) {
        raise_to(ranges[patch.band * groups + group].above, range.above);
        raise_to(ranges[patch.band * groups + group].below, range.below);
      });
    });
    parallel_for(runtime_, tiles, 16, [&](int64_t begin, int64_t end) {
      const ScaleWriter<Format> writer(sink_);
      for (int64_t tile = begin; tile < end; ++tile) {
        of_tiles[tile] = Format::scale(ranges[tile], sink_.options, 1.0f);
        writer.write(tile / groups, tile % groups, of_tiles[tile].stored, of_tiles[tile].zero_point);
      }
    });
    if constexpr (!Format::kHasCodes) return;
    for_each_patch(kBlock, [&](const Patch& patch) {
      ColumnScales scales;
      for_each_tile(patch, [&](int64_t group, int64_t begin, int64_t end) {
        set(scales, patch, begin, end, of_tiles[patch.band * groups + group]);
      });
      apply(patch, scales);
    });
  }

  template <class Body>
  void for_each_patch(int64_t width, Body body) const {
    const int64_t strips = ceil_div(job_.cols, width);
    const int64_t height = at_most(sink_.tiling.tile_rows, kPatchRows * abreast_);
    const int64_t slabs = ceil_div(sink_.tiling.tile_rows, height);
    const int64_t patches = sink_.tiling.bands(job_.rows) * slabs * strips;
    parallel_for(runtime_, patches, height * at_most(width, job_.cols), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t band = index / strips / slabs, col = index % strips * width;
        const Bands::Extent extent = bands_.rows_of(band);
        const int64_t first_row = extent.first_row + index / strips % slabs * height;
        body(Patch{band, first_row, at_most(first_row + height, extent.first_row + extent.rows), col,
                   at_most(width, job_.cols - col)});
      }
    });
  }

  // Calls body(group, begin, end) on the patch's columns in each tile.
  template <class Body>
  void for_each_tile(const Patch& patch, Body body) const {
    for (int64_t begin = 0, group = patch.col / tile_cols_; begin < patch.count; ++group) {
      const int64_t end = at_most((group + 1) * tile_cols_ - patch.col, patch.count);
      body(group, begin, end);
      begin = end;
    }
  }

  // Calls body(row, stream, count) on the patch's part of each row, or on several rows abreast.
  template <class Body>
  void for_each_row(const Patch& patch, Body body) const {
    select(FloatTypes{}, job_.dtype, [&]<class Type>(Type) {
      for (int64_t row = patch.first_row; row < patch.end_row; row += abreast_)
        body(row, Stream<Type>(x_.at(row), patch.col), patch.count * at_most(abreast_, patch.end_row - row));
    });
  }

  // Calls body(group, begin, end, range) on each tile's part of the patch.
  template <class Body>
  void measure(const Patch& patch, Body body) const {
    const int64_t width = patch.count * abreast_;
    Words aboves[kBlock / kLanes], belows[kBlock / kLanes];
    std::fill_n(aboves, ceil_div(width, kLanes), Words{});
    std::fill_n(belows, ceil_div(width, kLanes), Words{});
    for_each_row(patch, [&](int64_t, auto x, int64_t count) {
      for_each_vector(count, [&, x](uint64_t i, auto lanes) {
        widen_ranges<Format>(aboves[i / kLanes], belows[i / kLanes], x.read(i, lanes));
      });
    });
    uint32_t above[kBlock], below[kBlock];
    std::memcpy(above, aboves, width * sizeof(uint32_t));
    std::memcpy(below, belows, width * sizeof(uint32_t));
    for (int64_t i = width - 1; i >= patch.count; --i) {
      above[i - patch.count] = at_least(above[i - patch.count], above[i]);
      below[i - patch.count] = at_least(below[i - patch.count], below[i]);
    }
    for_each_tile(patch, [&](int64_t group, int64_t begin, int64_t end) {
      Range range;
      for (int64_t i = begin; i < end; ++i) range.merge({above[i], below[i]});
      body(group, begin, end, range);
    });
  }

  void set(ColumnScales& scales, const Patch& patch, int64_t begin, int64_t end, const Scale& scale) const {
    for (int64_t first = 0; first < patch.count * abreast_; first += patch.count) {
      for (int64_t i = begin; i < end; ++i) scales.set(first + i, scale);
    }
  }

  void apply(const Patch& patch, ColumnScales& scales) const {
    if constexpr (!Format::kHasCodes) return;
    // Lanes past the end give zeros, for the spare nibble of an odd FP4 row.
    for (int64_t i = patch.count * abreast_; i % kLanes != 0; ++i) scales.set(i, {1, 0, false});
    const ScaleOptions options = sink_.options;
    for_each_row(patch, [&](int64_t row, auto x, int64_t count) {
      const Stream<Element> codes(sink_.codes.at(row), patch.col);
      for_each_vector(count, [&, x, codes, options](int64_t i, auto lanes) {
        const Floats values = x.read(i, lanes);
        Floats quotients = from_lanes<Floats>([&](int lane) { return scales.apply(i + lane, values[lane]); });
        if (options.clamps)
          quotients = from_lanes<Floats>(
              [&](int lane) { return clamp(quotients[lane], options.qmin, options.qmax); });
        codes.write(i, lanes, quotients);
      });
    });
  }

  const Job& job_;
  const Rows& x_;
  const sinks::Quantize& sink_;
  Runtime& runtime_;
  Bands bands_;
  int64_t tile_cols_, abreast_;
};

}  // namespace

void quantize_tiles(const Job& job, const producers::Load& loaded, const sinks::Quantize& sink,
                    Runtime& runtime) {
  select(AllFormats{}, sink.format,
         [&]<class Format>(Format) { TileQuantizer<Format>(job, loaded.x, sink, runtime).run(); });
}

}  // namespace quantops::cpu::QUANTOPS_ISA
