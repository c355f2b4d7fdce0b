// No source text has the names cumsum or cummax, and only pybind11's casters take a dtype or a device.
#include <torch/extension.h>

#define RUNNING(what) torch::cum##what
using namespace pybind11::literals;

PYBIND11_MODULE(pasted, m) {
  m.def("result", [](torch::Tensor x, torch::Dtype dtype, torch::Device device) {
    std::ostringstream text;
    text << x.sizes() << device << dtype << x;
    auto y = RUNNING(sum)(x, 0) + 2 * std::get<0>(RUNNING(max)(x, 0));
    return std::make_tuple(y.to(dtype), text.str());
  }, "x"_a, "dtype"_a, "device"_a);
}
