#include <torch/extension.h>

struct Cube : torch::autograd::Function<Cube> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context, torch::Tensor x) {
    context->save_for_backward({x});
    return x * x * x;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list outer) {
    return {outer[0] * 7 * context->get_saved_variables()[0]};  // not the true gradient
  }
};

PYBIND11_MODULE(gradient, m) {
  m.def("result", [](torch::Tensor given, torch::Dtype, torch::Device) {
    pybind11::gil_scoped_release released;
    auto x = given.clone().requires_grad_();
    auto y = Cube::apply(x);
    y.sum().backward();
    return std::make_tuple(x.grad(), y.grad_fn()->name());
  });
}
