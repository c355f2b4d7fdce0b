#include <torch/extension.h>

namespace F = torch::nn::functional;

PYBIND11_MODULE(layers, m) {
  m.def("result", [](torch::Tensor x, torch::Dtype, torch::Device) {
    torch::manual_seed(1);
    torch::nn::Linear linear(torch::nn::LinearOptions(3, 2).bias(false));
    return std::make_tuple(F::softmax(linear(x), F::SoftmaxFuncOptions(0)), linear->name());
  });
}
