// A first draft: each output is one plain loop over the dimension that is summed.
#include "../arithmetic.h"

namespace layerlab {

void dense(const Dense& s, const float* x, const float* w, const float* bias, float* y) {
  Stage stage("stage::multiply");
  parallel_for(s.batch, 1, [&](Index begin, Index end) {
    for (Index n = begin; n < end; n++)
      for (Index o = 0; o < s.out; o++) {
        float sum = bias ? bias[o] : 0;
        for (Index i = 0; i < s.in; i++) sum += x[n * s.in + i] * w[o * s.in + i];
        y[n * s.out + o] = sum;
      }
  });
}

void dense_input_grad(const Dense& s, const float* dy, const float* w, float* dx) {
  Stage stage("stage::multiply");
  parallel_for(s.batch, 1, [&](Index begin, Index end) {
    for (Index n = begin; n < end; n++)
      for (Index i = 0; i < s.in; i++) {
        float sum = 0;
        for (Index o = 0; o < s.out; o++) sum += dy[n * s.out + o] * w[o * s.in + i];
        dx[n * s.in + i] = sum;
      }
  });
}

void dense_weight_grad(const Dense& s, const float* dy, const float* x, float* dw, float* dbias) {
  Stage stage("stage::multiply");
  parallel_for(s.out, 1, [&](Index begin, Index end) {
    for (Index o = begin; o < end; o++) {
      for (Index i = 0; i < s.in; i++) {
        float sum = 0;
        for (Index n = 0; n < s.batch; n++) sum += dy[n * s.out + o] * x[n * s.in + i];
        dw[o * s.in + i] = sum;
      }
      dbias[o] = 0;
      for (Index n = 0; n < s.batch; n++) dbias[o] += dy[n * s.out + o];
    }
  });
}

}  // namespace layerlab
