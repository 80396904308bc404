// The last part of a quantizing sink: storing a group's scale. The narrower writers have fewer branches.
#pragma once

#include "cuda/rowwise/stages/sinks/sink.cuh"

namespace quantops::cuda {

// Any dtype and layout.
struct AnyScales {
  ScaleView scales;

  explicit AnyScales(const sinks::Quantize& sink) : scales(sink.scales) {}

  __device__ __forceinline__ char* locate(int64_t band, int64_t group) const {
    return scales.at(band, group);
  }

  __device__ __forceinline__ void write(int64_t, Group group, const Scale& scale) const {
    __builtin_assume(__isGlobal(group.scale));
    scales.store(group.scale, group.is_last, scale.stored);
  }
};

struct ByteScales : AnyScales {
  using AnyScales::AnyScales;

  __device__ __forceinline__ void write(int64_t, Group group, const Scale& scale) const {
    __builtin_assume(__isGlobal(group.scale));
    scales.store_byte(group.scale, group.is_last, scale.stored);
  }
};

struct Float32Scales : AnyScales {
  using AnyScales::AnyScales;

  __device__ __forceinline__ char* locate(int64_t band, int64_t group) const {
    return scales.strided_at(band, group);
  }

  __device__ __forceinline__ void write(int64_t, Group group, const Scale& scale) const {
    global_at<uint32_t>(group.scale) = scale.stored;
  }
};

struct HalfScales : Float32Scales {
  using Float32Scales::Float32Scales;

  __device__ __forceinline__ void write(int64_t, Group group, const Scale& scale) const {
    global_at<uint16_t>(group.scale) = scale.stored;
  }
};

struct ScalesAndZeroPoints : AnyScales {
  ScaleView zero_points;

  explicit ScalesAndZeroPoints(const sinks::Quantize& sink)
      : AnyScales(sink), zero_points(sink.zero_points) {}

  __device__ __forceinline__ void write(int64_t band, Group group, const Scale& scale) const {
    AnyScales::write(band, group, scale);
    global_at<int32_t>(zero_points.at(band, group.index)) = static_cast<int32_t>(scale.zero_point);
  }
};

}  // namespace quantops::cuda
