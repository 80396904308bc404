// The kernel shape for scales down the columns of bands too short or too narrow to fill a block of chunks.
// A thread keeps to one column, and gathers its chunks from several rows.
#pragma once

#include "cuda/rowwise/kernels/summary.cuh"
#include "cuda/rowwise/stages/sinks/quantize.cuh"

namespace quantops::cuda {

template <class T>
class ThinColumn {
 public:
  static constexpr int N = ThinColumnGrid::kRowsPerStep;

  __device__ __forceinline__ ThinColumn(const ThinColumnGrid& grid, DenseRows x)
      : height_(grid.height), x_(x) {
    int64_t lane = 0;
    if (grid.summary.is_present()) {
      lane = grid.by_cols.divide(threadIdx.x);
      col = threadIdx.x - lane * grid.cols;
      band = grid.by_slabs.divide(blockIdx.x);
      slab = blockIdx.x - band * grid.slabs;
    } else {
      const int64_t thread = int64_t{blockIdx.x} * ThinColumnGrid::kThreads + threadIdx.x;
      band = grid.by_cols.divide(thread);
      col = thread - band * grid.cols;
    }
    is_live = band < grid.bands && lane < grid.height;
    is_first_lane = is_live && lane == 0;
    const int64_t in_band = int64_t{slab} * grid.slab_rows;
    first_row_ = band * grid.band_rows + in_band + lane;
    rows = is_live ? static_cast<int>(at_most<int64_t>(grid.slab_rows, grid.band_rows - in_band) - lane) : 0;
  }

  __device__ __forceinline__ int step_rows() const { return N * height_; }

  // Calls body(j, address) on each value of the step that starts `offset` rows after the thread's first.
  template <class Type>
  __device__ __forceinline__ void for_each_value(DenseRows tensor, int offset, auto body) const {
    char* address = tensor.at<Type>(first_row_ + offset, col);
    unrolled<N>([&](int j) {
      if (offset + j * height_ < rows) body(j, address);
      address += height_ * tensor.stride;
    });
  }

  __device__ __forceinline__ Chunk<T, N> load(int offset) const {
    using Code = std::conditional_t<T::kBits == 16, uint16_t, uint32_t>;
    uint32_t codes[N] = {};
    for_each_value<T>(x_, offset, [&](int j, char* address) { codes[j] = global_at<Code>(address); });
    Chunk<T, N> chunk = {};
    unrolled<N>([&](int j) { chunk.set_code(j, codes[j]); });
    return chunk;
  }

  template <bool HasZeroPoint>
  __device__ __forceinline__ Range measure(const Chunk<T, N>& first) const {
    PackedRange<T, HasZeroPoint> packed = {};
    packed.add(first);
#pragma unroll 1
    for (int offset = step_rows(); offset < rows; offset += step_rows()) packed.add(load(offset));
    return packed.total();
  }

  int64_t band, col;
  uint32_t slab = 0;
  int rows;  // from its first to the end of the slab
  bool is_live, is_first_lane;

 private:
  int64_t first_row_;
  int height_;
  DenseRows x_;
};

template <class T, bool HasZeroPoint>
__global__ void __launch_bounds__(ThinColumnGrid::kThreads)
    measure_thin_columns_kernel(NextKernel next, const __grid_constant__ ThinColumnGrid grid, DenseRows x,
                                char* scratch) {
  __shared__ uint32_t above[ThinColumnGrid::kThreads], below[ThinColumnGrid::kThreads];
  const ThinColumn<T> column(grid, x);
  wait_for_earlier_kernels(next);
  Range range = column.template measure<HasZeroPoint>(column.load(0));
  above[threadIdx.x] = range.above, below[threadIdx.x] = range.below;
  __syncthreads();
  if (!column.is_first_lane) return;
  const int cols = static_cast<int>(grid.cols);
  for (int other = threadIdx.x + cols; other < grid.height * cols; other += cols)
    range.merge({above[other], below[other]});
  grid.summary.at(scratch, column.band, column.slab)[column.col] = range;
}

template <class T, class Sink>
__global__ void __launch_bounds__(ThinColumnGrid::kThreads)
    thin_column_kernel(NextKernel next, const __grid_constant__ ThinColumnGrid grid, DenseRows x,
                       const __grid_constant__ Sink sink, char* scratch) {
  const ThinColumn<T> column(grid, x);
  wait_for_earlier_kernels(next);
  if (!column.is_live) return;
  auto chunk = column.load(0);
  const Range range = grid.summary.is_present() ? read_summary(grid.summary, scratch, column.band, column.col)
                                                : column.template measure<Sink::kHasZeroPoint>(chunk);
  const Scale scale = sink.scale_of(range);
  sink.write_scale(column.band,
                   {column.col, 1, column.is_first_lane && column.slab == 0, false,
                    sink.writer.locate(column.band, column.col)},
                   scale);
#pragma unroll 1
  for (int offset = 0; offset < column.rows;) {
    const auto codes = Encoder<typename Sink::Format>::encode(chunk, scale, range, sink.choice.options);
    column.template for_each_value<typename Sink::Element>(
        sink.codes, offset, [&](int j, char* address) { global_at<uint8_t>(address) = codes.code(j); });
    offset += column.step_rows();
    if (offset < column.rows) chunk = column.load(offset);
  }
}

}  // namespace quantops::cuda
