// Root-mean-square normalisation over the last dim: an ordinary C++ op that reads raw memory and knows nothing of ranks.

#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <cmath>
#include <optional>

at::Tensor rms_norm(const at::Tensor& x, const std::optional<at::Tensor>& gain, double eps) {
  TORCH_CHECK(x.dim() > 0 && x.size(-1) > 0, "x needs a last dim that is not empty");
  const int64_t width = x.size(-1);
  TORCH_CHECK(!gain || (gain->dim() == 1 && gain->size(0) == width), "gain must have the size of x's last dim");
  const at::Tensor rows = x.contiguous();
  const at::Tensor gains = gain ? gain->contiguous() : at::Tensor();
  at::Tensor result = at::empty_like(rows);
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "rms_norm", [&] {
    const scalar_t* in = rows.const_data_ptr<scalar_t>();
    const scalar_t* weights = gain ? gains.const_data_ptr<scalar_t>() : nullptr;
    scalar_t* out = result.mutable_data_ptr<scalar_t>();
    for (int64_t start = 0; start < rows.numel(); start += width) {
      double squares = 0;
      for (int64_t i = 0; i < width; ++i) squares += in[start + i] * in[start + i];
      const double scale = 1 / std::sqrt(squares / width + eps);
      for (int64_t i = 0; i < width; ++i) out[start + i] = in[start + i] * scale * (weights ? weights[i] : 1);
    }
  });
  return result;
}

TORCH_LIBRARY(example, library) { library.def("rms_norm(Tensor x, Tensor? gain, float eps) -> Tensor"); }

TORCH_LIBRARY_IMPL(example, CPU, library) { library.impl("rms_norm", &rms_norm); }
