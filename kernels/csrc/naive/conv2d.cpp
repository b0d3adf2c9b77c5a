// A first draft: the definition of convolution as plain loops, over a freshly padded copy of the input.
#include <algorithm>
#include <vector>

#include "../arithmetic.h"

namespace layerlab {
namespace {

// The input with its zero border: [batch * groups * channels, height, width].
struct Padded {
  explicit Padded(const Conv& shape)
      : s(shape),
        planes(s.batch * s.groups * s.channels),
        height(s.rows.size + 2 * s.rows.padding),
        width(s.cols.size + 2 * s.cols.padding),
        values(planes * height * width) {}

  Padded(const Conv& shape, const float* x) : Padded(shape) {
    Stage stage("stage::pad");
    for (Index plane = 0; plane < planes; plane++)
      for (Index i = 0; i < s.rows.size; i++)
        std::copy_n(x + (plane * s.rows.size + i) * s.cols.size, s.cols.size, inner_row(plane, i));
  }

  float* inner_row(Index plane, Index i) {
    return &values[(plane * height + i + s.rows.padding) * width + s.cols.padding];
  }

  // Calls visit(input value, index into w) for each tap under the output at image n, filter f, row i, column j.
  template <class Visit>
  void for_window(Index n, Index f, Index i, Index j, Visit visit) {
    for (Index c = 0; c < s.channels; c++)
      for (Index a = 0; a < s.rows.kernel; a++)
        for (Index b = 0; b < s.cols.kernel; b++) {
          Index plane = (n * s.groups + f / s.filters) * s.channels + c;
          Index row = i * s.rows.stride + a * s.rows.dilation, col = j * s.cols.stride + b * s.cols.dilation;
          visit(values[(plane * height + row) * width + col],
                ((f * s.channels + c) * s.rows.kernel + a) * s.cols.kernel + b);
        }
  }

  const Conv s;
  const Index planes, height, width;
  std::vector<float> values;
};

}  // namespace

void conv2d(const Conv& s, const float* x, const float* w, const float* bias, float* y) {
  Padded input(s, x);
  Index filters = s.groups * s.filters, rows = s.rows.out(), cols = s.cols.out();
  Stage stage("stage::multiply");
  parallel_for(s.batch, 1, [&](Index begin, Index end) {
    for (Index n = begin; n < end; n++)
      for (Index f = 0; f < filters; f++)
        for (Index i = 0; i < rows; i++)
          for (Index j = 0; j < cols; j++) {
            float sum = bias ? bias[f] : 0;
            input.for_window(n, f, i, j, [&](float value, Index tap) { sum += value * w[tap]; });
            y[((n * filters + f) * rows + i) * cols + j] = sum;
          }
  });
}

void conv2d_input_grad(const Conv& s, const float* dy, const float* w, float* dx) {
  Padded grad(s);
  Index filters = s.groups * s.filters, rows = s.rows.out(), cols = s.cols.out();
  {
    Stage stage("stage::multiply");
    parallel_for(s.batch, 1, [&](Index begin, Index end) {
      for (Index n = begin; n < end; n++)
        for (Index f = 0; f < filters; f++)
          for (Index i = 0; i < rows; i++)
            for (Index j = 0; j < cols; j++) {
              float g = dy[((n * filters + f) * rows + i) * cols + j];
              grad.for_window(n, f, i, j, [&](float& value, Index tap) { value += g * w[tap]; });
            }
    });
  }
  Stage stage("stage::crop");
  for (Index plane = 0; plane < grad.planes; plane++)
    for (Index i = 0; i < s.rows.size; i++)
      std::copy_n(grad.inner_row(plane, i), s.cols.size, dx + (plane * s.rows.size + i) * s.cols.size);
}

void conv2d_weight_grad(const Conv& s, const float* dy, const float* x, float* dw, float* dbias) {
  Padded input(s, x);
  Index filters = s.groups * s.filters, rows = s.rows.out(), cols = s.cols.out();
  std::fill_n(dw, filters * s.taps(), 0.0f);
  std::fill_n(dbias, filters, 0.0f);
  Stage stage("stage::multiply");
  parallel_for(filters, 1, [&](Index begin, Index end) {
    for (Index f = begin; f < end; f++)
      for (Index n = 0; n < s.batch; n++)
        for (Index i = 0; i < rows; i++)
          for (Index j = 0; j < cols; j++) {
            float g = dy[((n * filters + f) * rows + i) * cols + j];
            input.for_window(n, f, i, j, [&](float value, Index tap) { dw[tap] += g * value; });
            dbias[f] += g;
          }
  });
}

}  // namespace layerlab
