// quantops._info. It does not link torch, so it answers even when no binding fits.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "quantops/backend.h"
#include "quantops/info.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

std::vector<std::string> rehearse(const std::function<void()>& calls, int multiprocessors, int shared_bytes,
                                  int code_path) {
  using quantops::Rehearsal;
  if (multiprocessors < 1) throw py::value_error("expected at least one multiprocessor");
  struct Scope {
    Rehearsal* outer;
    ~Scope() { Rehearsal::current() = outer; }
  };
  Rehearsal rehearsal = {{multiprocessors, shared_bytes, code_path}, {}};
  const Scope scope = {std::exchange(Rehearsal::current(), &rehearsal)};
  calls();
  return rehearsal.lines;
}

py::dict named_formats() {
  py::dict formats;
  for (const quantops::FormatSpec& format : quantops::kFormats) {
    if (format.is_named()) formats[format.name] = format;
  }
  return formats;
}

}  // namespace

PYBIND11_MODULE(_info, module) {
  using namespace quantops;
  module.doc() = "What the kernel library was built with, and what can run on this machine.";

  py::class_<CudaBuild>(module, "CudaBuild")
      .def(py::init<int, std::string>(), "version"_a, "architectures"_a)
      .def_readonly("version", &CudaBuild::version)
      .def_readonly("architectures", &CudaBuild::architectures);

  py::class_<Gpu>(module, "Gpu")
      .def(py::init<std::string, int, int, std::string, bool>(), "name"_a, "capability"_a, "code_path"_a,
           "error"_a, "lacks_code"_a = true)
      .def_readonly("name", &Gpu::name)
      .def_readonly("capability", &Gpu::capability)
      .def_readonly("code_path", &Gpu::code_path)
      .def_readonly("error", &Gpu::error);

  py::class_<FormatSpec>(module, "FormatSpec")
      .def_readonly("group_size", &FormatSpec::group_size)
      .def_property_readonly("bits", [](const FormatSpec& format) { return bits_of(format.element); })
      .def_property_readonly("element", [](const FormatSpec& format) { return name_of(format.element); })
      .def_property_readonly("scale_dtype",
                             [](const FormatSpec& format) { return name_of(format.scale_dtype); })
      .def_property_readonly("rules", [](const FormatSpec& format) {
        std::vector<std::string> names;
        for (const NamedRule& rule : format.rules) names.emplace_back(rule.name);
        return names;
      });

  module.def("formats", &named_formats);
  module.def("kernel_names", &kernel_names);
  module.def("rehearse", &rehearse, "calls"_a, "multiprocessors"_a = 132, "shared_bytes"_a = 227 << 10,
             "code_path"_a = 90,
             "The lines that QUANTOPS_LOG would print for these calls on a GPU, by default an H100. No "
             "kernel runs.");
  module.def(
      "limit_gpus",
      [](int multiprocessors, int shared_bytes, int code_path) {
        if (multiprocessors < 0 || shared_bytes < 0 || code_path < 0)
          throw py::value_error("expected no negative limit");
        limit_gpus({multiprocessors, shared_bytes, code_path});
      },
      "multiprocessors"_a = 0, "shared_bytes"_a = 0, "code_path"_a = 0,
      "Plans this process's launches as if its GPUs had no more than this. Zero lifts a limit.");
  module.def("cpu_instruction_set", &cpu::instruction_set);
  module.def("cuda_build", &cuda_build);
  module.def("early_launch", &early_launch);
  module.def("set_early_launch", &set_early_launch, "is_on"_a);
  module.def("driver_version", &driver_version);
  module.def("gpu_count", &gpu_count);
  module.def("find_gpu", &find_gpu, "device"_a);
  module.def("why_cuda_fails", py::overload_cast<int>(&why_cuda_fails), "device"_a);
  module.def("why_cuda_fails",
             py::overload_cast<const CudaBuild&, int, const std::optional<Gpu>&>(&why_cuda_fails), "build"_a,
             "driver"_a, "gpu"_a);
}
