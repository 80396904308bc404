// Where a producer's values go. Making a sink checks its arguments and declares its results.
#pragma once

#include "binding/formats.h"
#include "binding/scale_layout.h"

namespace quantops::binding {

class StoreSink {
 public:
  StoreSink(Call& call, c10::SymIntArrayRef shape, ScalarType dtype, InPlace in_place);
  // Sets the job's sink, and runs it.
  void run(Job& job) const;

 private:
  Call& call_;
  const Tensor& output_;
};

// Groups along the last dimension, or one static scale in their place.
class GroupSink {
 public:
  struct Settings {
    const FormatSpec& format;
    int64_t group_size;
    Layout layout;
    ScaleOptions options;
    ScalarType scale_dtype;
    const Tensor* global_scale = nullptr;
    const Tensor* static_scale = nullptr;
    transforms::Hadamard hadamard = {};
  };

  GroupSink(Call& call, c10::SymIntArrayRef shape, const Settings& settings);
  // For a fused quantizer.
  GroupSink(Call& call, c10::SymIntArrayRef shape, const FormatArguments& arguments);
  // For `x` as it is, which alone may take a format that is for weights.
  GroupSink(Call& call, const Tensor& x, const FormatArguments& arguments);
  void run(Job& job, const Broadcast& importance = {}) const;
  // Starts the call, and quantizes `x` as it is.
  void run_on(const Tensor& x) const;

 private:
  void run_static(Job& job) const;

  Call& call_;
  Settings settings_;
  ScaleLayout layout_;
  const Tensor& codes_;
  const Tensor& scales_;
};

}  // namespace quantops::binding
