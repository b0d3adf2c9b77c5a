// Dense layers on register tiles. Each product runs along the dimension that is already contiguous, so nothing is
// packed or transposed: the forward pass takes dot products of rows, and the gradients add up scaled rows.
#include "tile.h"

namespace layerlab {
namespace {

// A block's operands stay in the L2 cache while its tiles reuse them.
constexpr Index kBlockRows = 16 * kRows, kDotOutputs = 32, kDotDepth = 1024, kSumCols = 512, kSumDepth = 128;

// Covers rows x cols with body(row, row end, col, col end), in parallel.
template <class Body>
void for_blocks(Index rows, Index cols, Index block_rows, Index block_cols, Index depth, Body body) {
  Stage stage("stage::multiply");
  Index down = ceil_div(rows, block_rows), cost = std::min(rows, block_rows) * std::min(cols, block_cols) * depth;
  parallel_for(down * ceil_div(cols, block_cols), grain(cost), [&](Index begin, Index end) {
    for (Index block = begin; block < end; block++) {
      Index row = block % down * block_rows, col = block / down * block_cols;
      body(row, std::min(row + block_rows, rows), col, std::min(col + block_cols, cols));
    }
  });
}

// y[n, o] = start[o] + x[n, k:k+depth] . w[o, k:k+depth], where start is the bias for k = 0, and y[n] after that.
template <int R, int V>
__attribute__((noinline)) void dot_tile(
    const Dense& s, const float* x, const float* w, const float* bias, float* y, Index k, bool rectify) {
  Tile<R, V> tile;
  tile.clear();
  Index depth = std::min(kDotDepth, s.in - k), in = s.in, out = s.out;
  tile.dot(depth, [&](int r) { return x + r * in + k; }, [&](int v) { return w + v * in + k; });
  Vec first = bias ? load_first(bias, V) : Vec{};
  rectify = rectify && k + depth == in;
  UNROLL for (int r = 0; r < R; r++) {
    Vec sum = tile.totals(r) + (k ? load_first(y + r * out, V) : first);
    store_first(y + r * out, rectify ? relu(sum) : sum, V);
  }
}

void forward(const Dense& s, const float* x, const float* w, const float* bias, float* y, bool rectify) {
  for_blocks(s.batch, s.out, kBlockRows, kDotOutputs, s.in, [&](Index n0, Index n1, Index o0, Index o1) {
    for (Index k = 0; k == 0 || k < s.in; k += kDotDepth)
      for_tiles<kVectors>(o0, o1, [&](Index o, auto v) {
        for_tiles<kRows>(n0, n1, [&](Index n, auto r) {
          dot_tile<decltype(r)::value, decltype(v)::value>(
              s, x + n * s.in, w + o * s.in, bias ? bias + o : nullptr, y + n * s.out + o, k, rectify);
        });
      });
  });
}

// c[i, j] = sum over k of a[i * row_stride + k * depth_stride] * b[k, j], with b and c `cols` wide.
struct Product {
  const float *a, *b;
  float* c;
  Index rows, cols, depth, row_stride, depth_stride;
};

// A Ragged tile is the one vector that runs over the last column.
template <int R, int V, bool Ragged>
__attribute__((noinline)) void sum_tile(const Product p, Index row, Index col, Index k0) {
  Index width = Ragged ? p.cols - col : kLanes;
  auto read = [&](const float* from) { return Ragged ? load_first(from, width) : load(from); };
  float* c = p.c + row * p.cols + col;
  Tile<R, V> tile;
  tile.fill([&](int r, int v) { return k0 ? read(c + r * p.cols + v * kLanes) : Vec{}; });
  for (Index k = k0, end = std::min(k0 + kSumDepth, p.depth); k < end; k++) {
    const float *a = p.a + row * p.row_stride + k * p.depth_stride, *b = p.b + k * p.cols + col;
    tile.multiply_add([&](int r) { return broadcast(a[r * p.row_stride]); }, [&](int v) { return read(b + v * kLanes); });
  }
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) store_first(c + r * p.cols + v * kLanes, tile.at[r][v], width);
}

void multiply(const Product& p) {
  Index block_rows = p.cols > kSumCols ? kBlockRows : 4 * kRows;  // a narrow product can only be shared by rows
  for_blocks(p.rows, p.cols, block_rows, kSumCols, p.depth, [&](Index i0, Index i1, Index j0, Index j1) {
    for (Index k = 0; k == 0 || k < p.depth; k += kSumDepth)
      for_tiles<kRows>(i0, i1, [&](Index i, auto r) {
        constexpr int R = decltype(r)::value;
        for_tiles<kVectors>(j0 / kLanes, j1 / kLanes, [&](Index vector, auto v) {
          sum_tile<R, decltype(v)::value, false>(p, i, vector * kLanes, k);
        });
        if (j1 % kLanes) sum_tile<R, 1, true>(p, i, j1 - j1 % kLanes, k);
      });
  });
}

}  // namespace

void dense(const Dense& s, const float* x, const float* w, const float* bias, float* y) {
  forward(s, x, w, bias, y, false);
}

void dense_relu(const Dense& s, const float* x, const float* w, const float* bias, float* y) {
  forward(s, x, w, bias, y, true);
}

void dense_input_grad(const Dense& s, const float* dy, const float* w, float* dx) {
  multiply({dy, w, dx, s.batch, s.in, s.out, s.out, 1});
}

void dense_weight_grad(const Dense& s, const float* dy, const float* x, float* dw, float* dbias) {
  multiply({dy, x, dw, s.out, s.in, s.batch, 1, s.out});
  Stage stage("stage::sum_bias");
  std::fill_n(dbias, s.out, 0.0f);
  for (Index n = 0; n < s.batch; n++)
    for (Index o = 0; o < s.out; o++) dbias[o] += dy[n * s.out + o];
}

void relu_grad(Index count, const float* dy, const float* y, float* dx) {
  for (Index i = 0; i < count; i += kLanes) {
    Index width = std::min<Index>(count - i, kLanes);
    store_first(dx + i, load_first(y + i, width) <= 0 ? Vec{} : load_first(dy + i, width), width);
  }
}

}  // namespace layerlab
