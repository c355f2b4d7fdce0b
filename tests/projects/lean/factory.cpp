// at::ones would compile in the place of torch::ones, and would not set requires_grad.
#include <torch/extension.h>

using namespace torch::indexing;

PYBIND11_MODULE(factory, m) {
  m.def("result", [](torch::Tensor x, torch::Dtype, torch::Device) {
    auto ones = torch::ones({3}, torch::requires_grad());
    auto picked = (ones * x + torch::tensor({1.0, 2.0, 3.0})).index({Slice(1, None)});
    return std::make_tuple(picked, std::to_string(ones.requires_grad()));
  });
}
