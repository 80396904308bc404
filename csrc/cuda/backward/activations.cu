// The activations' backward kernel. Memory bounds it, so it picks its function at run time.
#include "cuda/backward/choices.h"
#include "cuda/backward/launch.h"
#include "cuda/primitives/chunk.cuh"
#include "quantops/derivatives.h"

namespace quantops::cuda::backward {
namespace {

// One chunk of `x`, and the N values of the gradient that go with it.
template <class T, UpLayout Layout, bool IsAligned>
class Piece {
 public:
  __device__ __forceinline__ void locate(const ActivationBackward& pass, ChunkGrid grid, int64_t index) {
    const int64_t row = grid.by_row.divide(index), col = (index - row * grid.per_row) * N;
    place_ = {row, col, row >= pass.rows ? 0 : IsAligned ? N : count_before<N>(pass.cols, col)};
  }

  // A skipped row reads as zeros, and so gets zeros.
  __device__ __forceinline__ void fetch(const ActivationBackward& pass) {
    Place<IsAligned> read = place_;
    if (Layout != UpLayout::kNone && pass.skipped != nullptr && read.count != 0 && pass.skipped[read.row])
      read.count = 0;
    x_ = Chunk<T, kSpread * N>::load(pass.x, in_x(read));
    if constexpr (Layout == UpLayout::kApart) up_ = Chunk<T, N>::load(pass.up, read);
    gradient_ = Chunk<T, N>::load(pass.gradient, read);
  }

  __device__ __forceinline__ void finish(const ActivationBackward& pass) const {
    Floats<kSpread * N> x = x_.widen();
    const Floats<N> gradient = gradient_.widen();
    if constexpr (Layout == UpLayout::kNone) {
      try_select(derivatives::Plain{}, pass.function, [&]<class Function>(Function) {
        unrolled<N>([&](int i) { x.at[i] = Function::differentiate(x.at[i], gradient.at[i]).to_x; });
      });
    } else if constexpr (Layout == UpLayout::kApart) {
      Floats<N> up = up_.widen();
      try_select(derivatives::Gated{}, pass.function, [&]<class Function>(Function) {
        unrolled<N>([&](int i) { replace<Function>(x.at[i], up.at[i], pass.limit, gradient.at[i]); });
      });
      store(up, pass.to_up, place_);
    } else {
      try_select(derivatives::Interleaved{}, pass.function, [&]<class Function>(Function) {
        unrolled<N>(
            [&](int i) { replace<Function>(x.at[2 * i], x.at[2 * i + 1], pass.limit, gradient.at[i]); });
      });
    }
    store(x, pass.to_x, in_x(place_));
  }

 private:
  static constexpr int N = values_per_chunk(T::kBits, Layout);
  static constexpr int kSpread = Layout == UpLayout::kInterleaved ? 2 : 1;

  static __device__ __forceinline__ Place<IsAligned> in_x(Place<IsAligned> place) {
    return {place.row, kSpread * place.col, kSpread * place.count};
  }

  // With their gradients.
  template <class Function>
  static __device__ __forceinline__ void replace(float& gate, float& up, float limit, float gradient) {
    const GatedGradients found = differentiate_gated<Function>(gate, up, limit, gradient);
    gate = found.to_gate, up = found.to_up;
  }

  template <int Count>
  static __device__ __forceinline__ void store(const Floats<Count>& values, const Rows& rows,
                                               Place<IsAligned> place) {
    using Stored = Chunk<T, Count>;
    store_words<IsAligned>(rows.data + place.row * rows.stride + byte_offset<T>(place.col),
                           rows.data != nullptr ? Stored::bytes(place.count) : 0,
                           Stored::narrow(values).words);
  }

  Place<IsAligned> place_;
  Chunk<T, kSpread * N> x_;
  Chunk<T, N> up_, gradient_;
};

template <class T, UpLayout Layout, class Alignment>
__global__ void __launch_bounds__(kActivationThreads,
                                  blocks_with_registers(kActivationThreads,
                                                        Alignment::kId ? registers_for(Layout) : 0))
    activation_backward_kernel(NextKernel next, ActivationBackward pass, ChunkGrid grid) {
  constexpr int kPieces = chunks_per_thread(Layout);
  Piece<T, Layout, Alignment::kId> pieces[kPieces];
  const int64_t first = int64_t{blockIdx.x} * (kPieces * kActivationThreads) + threadIdx.x;
  unrolled<kPieces>([&](int j) { pieces[j].locate(pass, grid, first + j * kActivationThreads); });
  wait_for_earlier_kernels(next);
  unrolled<kPieces>([&](int j) { pieces[j].fetch(pass); });
  unrolled<kPieces>([&](int j) { pieces[j].finish(pass); });
}

}  // namespace

void launch(const ActivationBackward& pass, const ActivationPlan& plan, const Stream& stream) {
  using Layouts = Choices<UpLayout::kNone, UpLayout::kApart, UpLayout::kInterleaved>;
  select(FloatTypes{}, plan.kernel.dtype, [&]<class T>(T) {
    select(Layouts{}, plan.kernel.layout, [&]<class Layout>(Layout) {
      select(Alignments{}, plan.kernel.is_aligned, [&]<class Alignment>(Alignment) {
        stream.launch(plan.shape, activation_backward_kernel<T, Layout::kId, Alignment>, pass, plan.grid);
      });
    });
  });
}

}  // namespace quantops::cuda::backward
