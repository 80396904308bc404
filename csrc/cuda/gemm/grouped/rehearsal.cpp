// Grouped GEMM plans as text, for QUANTOPS_LOG and for rehearsals.
#include "cuda/gemm/grouped/plan.h"
#include "quantops/backend.h"

namespace quantops::cuda::gemm::grouped {
namespace {

using std::to_string;

constexpr const char* kSort = "sort slots";
constexpr const char* kGather = "gather x";

std::string name_of_simt(DType dtype) {
  return std::string("grouped GEMM without tensor cores, ") + quantops::name_of(dtype);
}

}  // namespace

std::vector<std::string> describe(const GroupedGemm& grouped, const Plan& plan) {
  const Gemm& gemm = grouped.gemm;
  const std::string slots = "; " + to_string(gemm.m) + " slots of " + to_string(grouped.experts) + " experts";
  const std::string sizes = slots + " x " + to_string(gemm.n) + " x " + to_string(gemm.k);
  std::vector<std::string> lines;
  if (plan.sort) lines.push_back(kSort + slots + plan.sort->describe());
  if (plan.gather) lines.push_back(kGather + slots + plan.gather->describe());
  if (const auto* mma = std::get_if<sm80::Plan>(&plan.multiplication))
    lines.push_back("grouped " + name_of(mma->kernel) + sizes + mma->shape.describe());
  else if (const auto* wgmma = std::get_if<sm90::Plan>(&plan.multiplication))
    lines.push_back(name_of(wgmma->kernel) + sizes + wgmma->shape.describe());
  else
    lines.push_back(name_of_simt(gemm.dtype) + sizes +
                    std::get<SimtPlan>(plan.multiplication).shape.describe());
  if (plan.sort) lines.push_back("scratch: " + to_string(plan.scratch.bytes) + " bytes");
  return lines;
}

// The wgmma kernels serve dense GEMMs too, and are listed with those.
std::vector<std::string> kernel_names() {
  std::vector<std::string> names = {kSort, kGather};
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) names.push_back(name_of_simt(dtype));
  for (const DType dtype : kInputTypes) {
    for (const FormatSpec& format : kWeightFormats) {
      for (const sm80::GroupedTile& tile : sm80::kGroupedTiles)
        names.push_back("grouped " + name_of(sm80::Kernel{tile.id, dtype, format.id}));
    }
  }
  return names;
}

}  // namespace quantops::cuda::gemm::grouped

namespace quantops {

void Rehearsal::run(const GroupedGemm& grouped, Runtime& runtime) const {
  const auto plan = cuda::gemm::grouped::make_plan(grouped, gpu, gpu.code_path == 90);
  for (const std::string& line : describe(grouped, plan)) runtime.log(line);
}

}  // namespace quantops
