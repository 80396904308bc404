#include "binding/call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>

#include <bit>
#include <cstdio>

#include "binding/checks.h"
#include "binding/overlap.h"
#include "quantops/info.h"

namespace quantops::binding {
namespace {

// Torch cannot copy every one-byte float type on every device.
Tensor copyable(const Tensor& tensor) {
  return tensor.element_size() == 1 && !tensor.is_neg() ? tensor.view(at::kByte) : tensor;
}

// Faulting a large new result in 4 KB at a time takes several times as long as computing it.
void ask_for_huge_pages(const c10::Storage& storage) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (storage.nbytes() < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(storage.data());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + storage.nbytes()) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // a refusal only costs time
}

}  // namespace

Call::Call(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments, uint32_t buffer_mask)
    : schema_(schema),
      arguments_(arguments),
      buffer_mask_(buffer_mask),
      unclaimed_buffers_(buffer_mask),
      device_(at::kCPU) {
  is_logging = rehearsal_ != nullptr || logs_plans();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Tensor* tensor = tensor_at(i);
    if (tensor == nullptr) {
      const bool is_required =
          arguments[i].isTensor() && schema.arguments()[i].type()->kind() == c10::TensorType::Kind;
      if (is_required) fail("expected ", name_of(i), " to be a tensor, got None");
      continue;
    }
    if (i == 0) device_ = tensor->device();
    if (tensor->device() != device_) {
      fail("expected ", name_of(i), " to be on ", device_, " like ", name_of(0), ", got ", tensor->device());
    }
    if (tensor->layout() != at::kStrided)
      fail("expected ", name_of(i), " to be dense, got ", tensor->layout());
  }
  if (device_.is_cuda()) {
    guard_.reset_device(device_);
    device = device_.index();
    stream = c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(device_).native_handle();
  }
}

const Tensor* Call::tensor_at(size_t argument) const {
  const c10::IValue& value = arguments_[argument];
  return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
}

const Tensor* Call::buffer_of(size_t result) const {
  return allocates() ? nullptr : tensor_at(std::countr_zero(buffer_mask_) + result);
}

void Call::fail_with(const std::string& message) const { TORCH_CHECK(false, schema_.name(), ": ", message); }

// Real tensors skip the dispatcher, which would cost more than the rest of a small call.
Tensor Call::allocate(c10::SymIntArrayRef shape, ScalarType dtype) const {
  if (device_.is_meta()) return at::empty_symint(shape, at::device(at::kMeta).dtype(dtype));
  const bool is_cuda = device_.is_cuda();
  c10::Allocator* allocator =
      is_cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
  const c10::DispatchKeySet keys(is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  Tensor tensor =
      at::detail::empty_generic(c10::asIntArrayRefUnchecked(shape), allocator, keys, dtype, std::nullopt);
  if (!is_cuda) ask_for_huge_pages(tensor.storage());
  return tensor;
}

const Tensor& Call::take_buffer(c10::SymIntArrayRef shape, ScalarType dtype, InPlace in_place) {
  const int argument = std::countr_zero(unclaimed_buffers_);
  unclaimed_buffers_ &= unclaimed_buffers_ - 1;
  if (in_place != InPlace::kNo)
    may_be_[result_count_] = in_place == InPlace::kYes ? ~0u : 1u << result_count_;
  const Tensor& buffer = *tensor_at(argument);
  check_dtype(*this, name_of(argument), buffer.scalar_type(), {dtype});
  check_shape(*this, name_of(argument), buffer, shape);
  return results_[result_count_++] = buffer;
}

const Tensor& Call::result(c10::SymIntArrayRef shape, ScalarType dtype, InPlace in_place) {
  if (!allocates()) return take_buffer(shape, dtype, in_place);
  return results_[result_count_++] = allocate(shape, dtype);
}

const Tensor& Call::strided_result(c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                                   const SymInt& storage_size, ScalarType dtype) {
  if (!allocates()) return take_buffer(shape, dtype, InPlace::kNo);
  Tensor tensor = allocate({storage_size}, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  return results_[result_count_++] = std::move(tensor);
}

void Call::check_buffers() const {
  for (size_t i = 0, result = 0; i < arguments_.size(); ++i) {
    if (!is_buffer(i)) continue;
    const uint32_t may_be = may_be_[result++];
    const Tensor& buffer = *tensor_at(i);
    if (overlaps_itself(buffer)) {
      fail("expected ", name_of(i), " not to overlap itself, got shape ", buffer.sizes(), " with strides ",
           buffer.strides());
    }
    for (size_t j = 0; j < arguments_.size(); ++j) {
      const Tensor* other = tensor_at(j);
      if (other == nullptr || (is_buffer(j) && j >= i) || !may_overlap(buffer, *other)) continue;
      if (!is_buffer(j) && (may_be >> j & 1) && is_same_view(buffer, *other)) continue;
      fail("expected ", name_of(i), " not to overlap ", name_of(j), ", got tensors that share memory");
    }
  }
}

bool Call::start() {
  if (!allocates()) {
    if (!device_.is_meta()) check_buffers();
    for (size_t i = 0; i < result_count_; ++i) results_[i].unsafeGetTensorImpl()->bump_version();
  }
  if (device_.is_meta()) return false;
  for (size_t i = 0; i < result_count_; ++i) {
    if (results_[i].numel() != 0) return true;
  }
  return false;
}

void Call::run(Job& job) {
  if (rehearsal_ != nullptr) return rehearsal_->run(job, *this);
  device_.is_cuda() ? cuda::run(job, *this) : cpu::run(job, *this);
}

void Call::run(const BackwardPass& pass) {
  if (rehearsal_ != nullptr) return rehearsal_->run(pass, *this);
  device_.is_cuda() ? cuda::run(pass, *this) : cpu::run(pass, *this);
}

void Call::run(const Routing& routing) {
  if (rehearsal_ != nullptr) return rehearsal_->run(routing, *this);
  device_.is_cuda() ? cuda::run(routing, *this) : cpu::run(routing, *this);
}

bool Call::try_run(const Gemm& gemm) {
  if (rehearsal_ != nullptr) return rehearsal_->try_run(gemm, *this);
  return device_.is_cuda() ? cuda::try_run(gemm, *this) : cpu::try_run(gemm, *this);
}

bool Call::try_run(const GroupedGemm& grouped) {
  if (rehearsal_ == nullptr && !device_.is_cuda()) return false;
  rehearsal_ != nullptr ? rehearsal_->run(grouped, *this) : cuda::run(grouped, *this);
  return true;
}

void Call::log(const std::string& line) {
  if (rehearsal_ != nullptr) return rehearsal_->lines.push_back(line);
  std::fprintf(stderr, "%s: %s\n", schema_.name().c_str(), line.c_str());
}

std::string Call::name_of(const Tensor& tensor) const {
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (tensor_at(i) != nullptr && tensor_at(i)->const_data_ptr() == tensor.const_data_ptr())
      return name_of(i);
  }
  return "a result";
}

std::span<Tensor> Call::finish() {
  for (const auto& [buffer, stand_in] : staged_) buffer.copy_(stand_in);
  return {results_, result_count_};
}

Tensor Call::keep(Tensor tensor) { return temporaries_.emplace_back(std::move(tensor)); }

Tensor Call::stage(const Tensor& buffer) {
  const Tensor target = copyable(buffer);
  Tensor stand_in = allocate(target.sym_sizes(), target.scalar_type());
  if (preserves_buffers_) stand_in.copy_(target);
  staged_.emplace_back(target, stand_in);
  return stand_in.view(buffer.scalar_type());
}

void* Call::scratch(size_t bytes) { return temporary({static_cast<int64_t>(bytes)}, at::kByte).data_ptr(); }

void Call::parallel_for(int64_t count, int64_t grain, Task task, void* state) {
  if (count <= grain) return task(0, count, state);
  // at::parallel_for would be serial here, without OpenMP. This entry uses torch's own pool.
  if (torch_parallel_for(0, count, grain, task, state) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("a CPU thread failed, most likely for lack of memory");
  }
}

}  // namespace quantops::binding
