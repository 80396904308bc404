// One call of an operator: its errors, its results and what the back end may borrow.
//
// An operator is one function of a Call and its arguments. It checks them and declares its results
// without reading data, so the same code serves CUDA, CPU, Meta, the allocating form and `.out`.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <span>
#include <string_view>

#include "quantops/backend.h"

namespace quantops::binding {

using at::ScalarType;
using at::Tensor;
using c10::SymInt;
using Shape = c10::SmallVector<SymInt, 6>;

// Registering an operator checks it.
inline constexpr size_t kMostResults = 4;

// Whether a result's buffer may be exactly one of the inputs: any, or only the argument with the result's
// number.
enum class InPlace { kNo, kYes, kOwnInput };

class Call final : public Runtime {
 public:
  // `buffer_mask` has a bit for each argument that receives a result.
  Call(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments, uint32_t buffer_mask);

  const std::string& operator_name() const { return schema_.name(); }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    fail_with(c10::str(parts...));
  }

  // Declares the next result: a new tensor, or the caller's buffer once it has been checked.
  const Tensor& result(c10::SymIntArrayRef shape, ScalarType dtype, InPlace in_place = InPlace::kNo);
  // The same for a new tensor with gaps. `storage_size` counts elements, the last gap included.
  const Tensor& strided_result(c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                               const SymInt& storage_size, ScalarType dtype);

  bool allocates() const { return buffer_mask_ == 0; }
  // The caller's buffer for a result, not yet checked, or null. It is for a result that can have several
  // dtypes.
  const Tensor* buffer_of(size_t result) const;

  // Ends the checks. False when there is nothing to run: on Meta, or when every result is empty.
  bool start();
  void run(Job& job);
  void run(const BackwardPass& pass);
  void run(const Routing& routing);
  // False if the back end leaves it to torch.
  bool try_run(const Gemm& gemm);
  // False on CPU, which takes one expert at a time.
  bool try_run(const GroupedGemm& grouped);
  // Copies staged results to their buffers, and returns the results.
  std::span<Tensor> finish();

  // Keeps a temporary alive until the call ends.
  Tensor keep(Tensor tensor);
  Tensor temporary(c10::SymIntArrayRef shape, ScalarType dtype) { return keep(allocate(shape, dtype)); }
  // Frees the temporaries that were made during its life, so that a loop does not pile them up.
  class Scope {
   public:
    explicit Scope(Call& call) : temporaries_(call.temporaries_), count_(temporaries_.size()) {}
    Scope(const Scope&) = delete;
    ~Scope() { temporaries_.resize(count_); }

   private:
    std::vector<Tensor>& temporaries_;
    size_t count_;
  };
  // A contiguous stand-in for a buffer that kernels cannot address.
  Tensor stage(const Tensor& buffer);
  // Makes stand-ins start as copies, for a kernel that leaves some rows alone.
  void preserve_buffers() { preserves_buffers_ = true; }

  void* scratch(size_t bytes) override;
  void parallel_for(int64_t count, int64_t grain, Task task, void* state) override;
  void log(const std::string& line) override;
  // The argument that a tensor is a view of, for the log.
  std::string name_of(const Tensor& tensor) const;

 private:
  [[noreturn]] void fail_with(const std::string& message) const;
  const std::string& name_of(size_t argument) const { return schema_.arguments()[argument].name(); }
  bool is_buffer(size_t argument) const { return buffer_mask_ >> argument & 1; }
  const Tensor* tensor_at(size_t argument) const;
  const Tensor& take_buffer(c10::SymIntArrayRef shape, ScalarType dtype, InPlace in_place);
  Tensor allocate(c10::SymIntArrayRef shape, ScalarType dtype) const;
  void check_buffers() const;

  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> arguments_;
  uint32_t buffer_mask_;
  uint32_t unclaimed_buffers_;
  uint32_t may_be_[kMostResults] = {};  // for each buffer, a bit for each input that it may be
  bool preserves_buffers_ = false;
  Rehearsal* rehearsal_ = Rehearsal::current();
  c10::Device device_;
  c10::OptionalDeviceGuard guard_;
  size_t result_count_ = 0;
  Tensor results_[kMostResults];
  std::vector<Tensor> temporaries_;
  std::vector<std::pair<Tensor, Tensor>> staged_;
};

}  // namespace quantops::binding
