// One backward pass through torch::nn and a custom autograd function. It needs no Python.
#include <torch/torch.h>

#include <cstdio>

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

int main() {
  torch::nn::Linear linear(torch::nn::LinearOptions(3, 1).bias(false));
  torch::nn::init::constant_(linear->weight, 2);
  // at::ones would compile in the place of torch::ones, and would not set requires_grad.
  auto x = torch::ones({3}, torch::requires_grad());
  auto y = Cube::apply(linear(x));
  y.sum().backward();
  printf("%s %s\n", linear->name().c_str(), y.grad_fn()->name().c_str());
  printf("%g %g %g\n", y.item<float>(), linear->weight.grad().sum().item<float>(),
         x.grad().sum().item<float>());
}
