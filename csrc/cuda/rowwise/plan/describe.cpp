// Plans as text, for QUANTOPS_LOG and for rehearsals.
#include <algorithm>

#include "cuda/rowwise/plan/catalog.h"
#include "cuda/rowwise/plan/plan.h"

namespace quantops::cuda {
namespace {

// In the order of their enumerations.
constexpr const char* kShapes[] = {"chunks",
                                   "stacked chunks",
                                   "tiny chunks",
                                   "narrow rows",
                                   "spread rows",
                                   "full rows",
                                   "long rows",
                                   "square long rows",
                                   "add squares",
                                   "live chunks",
                                   "live rows",
                                   "heads",
                                   "pairs",
                                   "tiles",
                                   "measure spans",
                                   "spans",
                                   "walks",
                                   "measure columns",
                                   "merge columns",
                                   "columns",
                                   "measure thin columns",
                                   "thin columns",
                                   "transpose"};
constexpr const char* kAddressings[] = {"dense", "strided", "unaligned", "any"};
constexpr const char* kSinks[] = {
    "store",    "default groups",   "searched groups", "weighted groups",   "small groups",
    "segments", "default segments", "static",          "static per column", "ranges"};

std::string name_of(const Kernel& kernel, ProducerId producer) {
  std::string name = kernel.traits().name;
  if (producer.kind == ProducerKind::kActivate || producer.kind == ProducerKind::kGated) {
    const auto append = [&]<class Function>(Function) { name = name + " " + Function::kName; };
    const auto function = activation_of(producer);
    if (!producer.has_option()) return name + " (any function)";
    if (!try_select(Activations{}, function, append)) select(AllGatings{}, function, append);
    return rounds_activation(producer) ? name + ", rounded" : name;
  }
  if (kernel.traits().has_row_statistics) {
    if (!producer.has_option()) return name + " (any)";
    if (kernel.has_terms(NormTerms::kModulation)) return name + " with modulation";
    if (kernel.has_terms(NormTerms::kOutputGate)) return name + " with output gate";
    return kernel.has_terms(NormTerms::kOffsetWeight) ? name + " with offset" : name;
  }
  return producer.has_option() ? name + " " + quantops::name_of(static_cast<DType>(producer.option)) : name;
}

std::string name_of(const Kernel& kernel, SinkId sink) {
  const std::string name = kSinks[static_cast<int>(sink.kind)];
  if (kernel.has_groups()) return kernel.format().name + (" " + name);
  if (sink.kind == SinkKind::kStore) return name;
  if (sink.kind == SinkKind::kRanges) return sink.option ? "signed " + name : name;
  return quantops::name_of(static_cast<DType>(sink.option)) + (" " + name);
}

std::string name_of(TransformId transform) {
  if (transform.kind == TransformKind::kNone) return "";
  if (transform.kind == TransformKind::kHadamard) return "hadamard -> ";
  return transform.has_option()
             ? std::string("rope by ") + quantops::name_of(static_cast<DType>(transform.option)) + " -> "
             : "rope -> ";
}

std::string name_of(const Kernel& kernel) {
  const std::string shape = kShapes[static_cast<int>(kernel.shape)];
  if (kernel.shape == Shape::kMergeColumns || kernel.shape == Shape::kAddLongRowSquares) return shape;
  const std::string start = shape + ", " + kAddressings[static_cast<int>(kernel.addressing)];
  if (kernel.shape == Shape::kTranspose) return start + " " + std::to_string(bits_of(kernel.dtype)) + "-bit";
  return start + " " + quantops::name_of(kernel.dtype) + ": " + name_of(kernel, kernel.producer) + " -> " +
         name_of(kernel.transform) + name_of(kernel, kernel.sink);
}

}  // namespace

std::vector<std::string> describe(const Job& job, const Plan& plan) {
  using std::to_string;
  std::vector<std::string> lines;
  if (plan.steps.back().part != Part::kWhole) {
    const bool has_three = std::ranges::count(plan.steps, Part::kTransform, &Step::part) != 0;
    lines.push_back(std::string("fallback: no fused kernel, so ") + (has_three ? "three" : "two") + " steps");
  }
  for (const Step& step : plan.steps) {
    const int64_t twin_rows = job.twin != nullptr ? job.twin->rows : 0;
    const int64_t rows = step.part == Part::kWhole ? job.rows + twin_rows
                         : step.is_twin            ? twin_rows
                                                   : job.rows;
    lines.push_back(name_of(kCatalog[step.kernel]) + "; " + to_string(rows) + " x " + to_string(job.cols) +
                    step.shape.describe());
  }
  if (plan.scratch_bytes != 0) lines.push_back("scratch: " + to_string(plan.scratch_bytes) + " bytes");
  return lines;
}

std::vector<std::string> row_wise_kernel_names() {
  std::vector<std::string> names;
  for (int index = 0; index < kCatalog.size(); ++index) names.push_back(name_of(kCatalog[index]));
  return names;
}

}  // namespace quantops::cuda
