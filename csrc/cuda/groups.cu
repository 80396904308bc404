// Plain loads, quantized in groups that lie within a row.
#include "cuda/groups.cuh"
#include "cuda/producers.cuh"

namespace quantops::cuda {
namespace {

template <class T, class Format>
bool try_format(const Source& source, const Quantization& job, Runtime& runtime) {
  // Only dynamic_quantize_mxfp4 changes an MX group's size. Groups of an odd size share bytes.
  if constexpr (Format::kId == Mxfp4Format::kId) {
    const int64_t size = job.tiling.tile_cols;
    if (size % 2 != 0 && size < source.cols) return false;
    if (size != Format::kGroupSize) return try_groups_of_any_size<Load<T>, Format>(source, job, runtime);
  }
  // A thread has one group at most, so with tiny ones most of a usual chunk would be padding.
  if constexpr (Format::kHasAnyGroupSize && Format::Element::kBits == 8) {
    constexpr int kTiny = kPerWord<typename Format::Element>;
    if (const int64_t size = group_size_of(source, job); size <= kTiny) {
      launch_walk<kTiny, Walk::kIrregular, Load<T>>(source, Quantize<Format>(job), runtime, size);
      return true;
    }
  }
  return try_groups<Load<T>, Format>(source, job, runtime);
}

}  // namespace

bool try_quantize_groups(const Source& source, const Quantization& job, Runtime& runtime) {
  if (job.tiling.tile_rows > 1) return false;
  bool is_done = false;
  if (source.dtype == DType::kE4M3) {
    select(List<Nvfp4Format, Mxfp4Format>{}, job.format,
           [&]<class Format>(Format) { is_done = try_groups<LoadE4M3, Format>(source, job, runtime); });
    return is_done;
  }
  select(FloatTypes{}, source.dtype, [&]<class T>(T) {
    select(AllFormats{}, job.format,
           [&]<class Format>(Format) { is_done = try_format<T, Format>(source, job, runtime); });
  });
  return is_done;
}

}  // namespace quantops::cuda
