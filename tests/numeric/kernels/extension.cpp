// Kernels that read their arguments as float32 without asking, as hurried ones do.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/utils/pybind.h>

#include <cmath>

using at::Tensor;

static float* at_row(const Tensor& tensor, int64_t row) {
  return static_cast<float*>(tensor.data_ptr()) + row * tensor.size(-1);
}

static float inverse_rms(const float* x, int64_t width) {
  float squares = 0;
  for (int64_t i = 0; i < width; i++) squares += x[i] * x[i];
  return 1 / std::sqrt(squares / width + 1e-6f);
}

Tensor rms_norm(Tensor x, Tensor weight) {
  Tensor y = at::empty_like(x);
  int64_t width = x.size(1);
  for (int64_t row = 0; row < x.size(0); row++) {
    float *in = at_row(x, row), *out = at_row(y, row), *w = at_row(weight, 0);
    float scale = inverse_rms(in, width);
    for (int64_t i = 0; i < width; i++) out[i] = in[i] * scale * w[i];
  }
  return y;
}

std::vector<Tensor> rms_norm_backward(Tensor grad, Tensor x, Tensor weight) {
  Tensor for_x = at::empty_like(x), for_weight = at::zeros_like(weight);
  int64_t width = x.size(1);
  float *w = at_row(weight, 0), *dw = at_row(for_weight, 0);
  for (int64_t row = 0; row < x.size(0); row++) {
    float *in = at_row(x, row), *g = at_row(grad, row), *dx = at_row(for_x, row);
    float scale = inverse_rms(in, width), along = 0;
    for (int64_t i = 0; i < width; i++) along += g[i] * w[i] * in[i] * scale / width;
    for (int64_t i = 0; i < width; i++) {
      dx[i] = scale * (g[i] * w[i] - in[i] * scale * along);
      dw[i] += g[i] * in[i] * scale;
    }
  }
  return {for_x, for_weight};
}

Tensor softmax(Tensor x) {
  Tensor y = at::empty_like(x);
  int64_t width = x.size(1);
  for (int64_t row = 0; row < x.size(0); row++) {
    float *in = at_row(x, row), *out = at_row(y, row);
    float top = *std::max_element(in, in + width), total = 0;
    for (int64_t i = 0; i < width; i++) total += out[i] = std::exp(in[i] - top);
    for (int64_t i = 0; i < width; i++) out[i] /= total;
  }
  return y;
}

std::vector<Tensor> softmax_backward(Tensor grad, Tensor x) {
  Tensor for_x = softmax(x);
  int64_t width = x.size(1);
  for (int64_t row = 0; row < x.size(0); row++) {
    float *p = at_row(for_x, row), *g = at_row(grad, row), along = 0;
    for (int64_t i = 0; i < width; i++) along += g[i] * p[i];
    for (int64_t i = 0; i < width; i++) p[i] *= g[i] - along;
  }
  return {for_x};
}

Tensor swiglu(Tensor gate, Tensor up) {
  Tensor y = at::empty_like(gate);
  float *a = at_row(gate, 0), *b = at_row(up, 0), *out = at_row(y, 0);
  for (int64_t i = 0; i < gate.numel(); i++) out[i] = a[i] / (1 + std::exp(-a[i])) * b[i];
  return y;
}

std::vector<Tensor> swiglu_backward(Tensor grad, Tensor gate, Tensor up) {
  Tensor for_gate = at::empty_like(gate), for_up = at::empty_like(up);
  float *a = at_row(gate, 0), *b = at_row(up, 0), *g = at_row(grad, 0);
  float *da = at_row(for_gate, 0), *db = at_row(for_up, 0);
  for (int64_t i = 0; i < gate.numel(); i++) {
    float s = 1 / (1 + std::exp(-a[i]));
    da[i] = g[i] * b[i] * s * (1 + a[i] * (1 - s));
    db[i] = g[i] * a[i] * s;
  }
  return {for_gate, for_up};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("rms_norm", &rms_norm).def("rms_norm_backward", &rms_norm_backward);
  module.def("softmax", &softmax).def("softmax_backward", &softmax_backward);
  module.def("swiglu", &swiglu).def("swiglu_backward", &swiglu_backward);
}
