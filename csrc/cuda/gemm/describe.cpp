// GEMM plans as text, for QUANTOPS_LOG and for rehearsals.
#include "cuda/gemm/grouped/plan.h"

namespace quantops::cuda::gemm {
namespace {

using std::to_string;

std::string name_with_tile(const char* instruction, const auto& kernel, const char* kind, int m, int n) {
  return std::string("GEMM by ") + instruction + ", " + quantops::name_of(kernel.dtype) + ": " +
         spec_of(kernel.format).name + " weights, " + kind + " M" + to_string(m) + " N" + to_string(n);
}

std::string name_of_reduction(DType dtype) {
  return std::string("stream-K reduction, ") + quantops::name_of(dtype);
}

}  // namespace

std::string name_of(const sm80::Kernel& kernel) {
  const sm80::WarpTile tile = sm80::shape_of(kernel.tile);
  return name_with_tile("mma.sync", kernel, "warp tile", tile.m, tile.n);
}

std::string name_of(const sm90::Kernel& kernel) {
  return name_with_tile("wgmma", kernel, "tile", kernel.tile_m, sm90::kTileN);
}

std::vector<std::string> describe(const Gemm& gemm, const Plan& plan) {
  const std::string sizes = "; " + to_string(gemm.m) + " x " + to_string(gemm.n) + " x " + to_string(gemm.k);
  std::vector<std::string> lines = {std::visit(
      [&](const auto& each) { return name_of(each.kernel) + sizes + each.shape.describe(); }, plan)};
  if (const auto* by_wgmma = std::get_if<sm90::Plan>(&plan); by_wgmma != nullptr && by_wgmma->reduction) {
    const sm90::Schedule& schedule = by_wgmma->schedule;
    lines.push_back(name_of_reduction(gemm.dtype) + "; " +
                    to_string(schedule.split_units / schedule.k_tiles) + " tiles that " +
                    to_string(schedule.split_ctas) + " CTAs share" + by_wgmma->reduction->describe());
    lines.push_back("scratch: " + to_string(by_wgmma->scratch_bytes) + " bytes");
  }
  return lines;
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names = grouped::kernel_names();
  for (const DType dtype : kInputTypes) {
    for (const FormatSpec& format : kWeightFormats) {
      for (const sm80::WarpTile& tile : sm80::kWarpTiles) {
        if (sm80::is_compiled(tile.id, format.id))
          names.push_back(name_of(sm80::Kernel{tile.id, dtype, format.id}));
      }
      for (const int tile_m : sm90::kTileMs) {
        if (sm90::StageLayout{tile_m, bits_of(format.element)}.is_compiled())
          names.push_back(name_of(sm90::Kernel{tile_m, dtype, format.id}));
      }
    }
    names.push_back(name_of_reduction(dtype));
  }
  return names;
}

}  // namespace quantops::cuda::gemm
