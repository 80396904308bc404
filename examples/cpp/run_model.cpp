// Runs a model that uses quantops operators, without Python.
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr char kUsage[] = R"(usage: run_model LIBRARY MODEL INPUT OUTPUT [DEVICE]
  LIBRARY  the file that quantops.library_path() names
  MODEL    a TorchScript file, or an AOTInductor package (.pt2)
  INPUT    a tensor written by torch.save
  OUTPUT   where to write the result, for torch.load
  DEVICE   cpu (the default) or cuda
)";

// Loading the library registers the operators. It must come before the model that calls them.
void load_operators(const std::string& library) {
  if (dlopen(library.c_str(), RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
}

at::Tensor run(const std::string& model, const at::Tensor& input) {
  if (model.ends_with(".pt2")) return torch::inductor::AOTIModelPackageLoader(model).run({input}).at(0).cpu();
  return torch::jit::load(model, input.device()).forward({input}).toTensor().cpu();
}

at::Tensor read_tensor(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  return torch::jit::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {})).toTensor();
}

void write_tensor(const at::Tensor& tensor, const std::string& path) {
  const std::vector<char> bytes = torch::jit::pickle_save(tensor);
  std::ofstream file(path, std::ios::binary);
  if (!file.write(bytes.data(), std::ssize(bytes)).flush()) throw std::runtime_error("cannot write " + path);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5 && argc != 6) {
    std::cerr << kUsage;
    return 2;
  }
  try {
    load_operators(argv[1]);
    const c10::InferenceMode no_gradients;
    const at::Device device(argc == 6 ? argv[5] : "cpu");
    const at::Tensor output = run(argv[2], read_tensor(argv[3]).to(device));
    write_tensor(output, argv[4]);
    std::cout << "wrote " << output.scalar_type() << " " << output.sizes() << " to " << argv[4] << "\n";
  } catch (const std::exception& error) {
    std::cerr << "run_model: " << error.what() << "\n";
    return 1;
  }
}
