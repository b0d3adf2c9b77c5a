// Convolution and its input gradient as an implicit matrix product: filters x taps, by taps x cells of a panel.
#include "panel.h"

namespace layerlab {
namespace {

// One band of one image and group. Pointers are at the group's first filter and the band's first cell.
struct Band {
  const float* panel;
  const Index* offsets;
  const float *w, *bias;
  Index taps, filters, cells;
  Index out, filter_stride;  // where its outputs go in y
};

template <int R, int V, class Input>
ALWAYS_INLINE void convolve(Tile<R, V>& tile, const Band& band, Index filter, Input input) {
  tile.fill([&](int r, int) { return broadcast(band.bias ? band.bias[filter + r] : 0.0f); });
  const float* w = band.w + filter * band.taps;
  for (Index tap = 0; tap < band.taps; tap++)
    tile.multiply_add([&](int r) { return broadcast(w[r * band.taps + tap]); }, [&](int v) { return input(tap, v); });
}

// The tile's vectors are consecutive cells.
template <int R, int V>
__attribute__((noinline)) void conv_tile(const Band& band, Index filter, Index cell, float* y) {
  Tile<R, V> tile;
  const float* from = band.panel + cell;
  convolve(tile, band, filter, [&](Index tap, int v) { return load(from + band.offsets[tap] + v * kLanes); });
  Index last = std::min<Index>(band.cells - cell - (V - 1) * kLanes, kLanes);
  UNROLL for (int r = 0; r < R; r++) {
    float* to = y + band.out + (filter + r) * band.filter_stride + cell;
    UNROLL for (int v = 0; v < V - 1; v++) store(to + v * kLanes, tile.at[r][v]);
    store_first(to + (V - 1) * kLanes, tile.at[r][V - 1], last);
  }
}

// The tile's vectors are the four corners of the same cells, so pooling compares whole registers.
template <int R>
__attribute__((noinline)) void pooled_tile(const Band& band, Index filter, Index cell, float* y, uint8_t* choice) {
  Tile<R, 4> tile;
  const float* from = band.panel + cell;
  convolve(tile, band, filter, [&](Index tap, int corner) { return load(from + band.offsets[4 * tap + corner]); });
  Index count = std::min<Index>(band.cells - cell, kLanes);
  Index at = band.out + filter * band.filter_stride + cell, stride = band.filter_stride;
  UNROLL for (int r = 0; r < R; r++) {
    Vec best = tile.at[r][0];
    Ints winner{};
    UNROLL for (int corner = 1; corner < 4; corner++) {
      Vec value = tile.at[r][corner];
      Ints wins = (value > best) | (value != value);  // torch's rule: the first of a tie, the last NaN
      best = wins ? value : best;
      winner = wins ? Ints{} + corner : winner;
    }
    store_first(y + at + r * stride, relu(best), count);
    store_first(choice + at + r * stride, best <= 0 ? Ints{} + kNoWinner : winner, count);
  }
}

// Packs each band of each image, and calls multiply(band) while the panel is in cache.
template <class Rows, class Multiply>
void for_bands(const Conv& s, Index pool, Rows rows, const float* w, const float* bias, Multiply multiply) {
  Stage stage("stage::pack_and_multiply");
  const PanelLayout l(s, pool);
  Index taps = s.taps(), plane = l.rows * l.cols, cost = l.band_rows * l.cols * pool * pool * s.filters * taps;
  parallel_for(s.batch * s.groups * l.bands, grain(cost), [&](Index begin, Index end) {
    Packer packer(l);
    Scratch panel(l.size);
    for (Index item = begin; item < end; item++) {
      Index image = item / l.bands, band = item % l.bands, filter = image % s.groups * s.filters;
      packer.pack(band, [&](Index c, Index row, float* to) { rows(image * s.channels + c, row, to); }, panel.data());
      multiply(Band{panel.data(), l.offsets.data(), w + filter * taps, bias ? bias + filter : nullptr, taps, s.filters,
                    l.rows_in(band) * l.cols, image * s.filters * plane + band * l.band_rows * l.cols, plane});
    }
  });
}

template <class Rows>
void plain_conv(const Conv& s, Rows rows, const float* w, const float* bias, float* y) {
  for_bands(s, 1, rows, w, bias, [&](const Band& band) {
    for_tiles<kVectors>(0, ceil_div(band.cells, kLanes), [&](Index vector, auto v) {
      for_tiles<kRows>(0, band.filters, [&](Index filter, auto r) {
        conv_tile<decltype(r)::value, decltype(v)::value>(band, filter, vector * kLanes, y);
      });
    });
  });
}

// [groups, filters, channels, kernel] becomes [groups, channels, filters, kernel reversed].
std::vector<float> flip_weights(const Conv& s, const float* w) {
  Stage stage("stage::flip_weights");
  Index kernel = s.rows.kernel * s.cols.kernel;
  std::vector<float> flipped(s.groups * s.filters * s.taps());
  for (Index g = 0; g < s.groups; g++)
    for (Index f = 0; f < s.filters; f++)
      for (Index c = 0; c < s.channels; c++, w += kernel)
        std::reverse_copy(w, w + kernel, &flipped[((g * s.channels + c) * s.filters + f) * kernel]);
  return flipped;
}

// The input gradient is a convolution of dy with flipped weights, once dy is spread out by the stride. The spread
// rows and columns reach as far as the input does, which a stride may have left short.
template <class Rows>
void input_grad(const Conv& s, Rows dy, const float* w, float* dx) {
  auto transposed = [](const Axis& a) {
    return Axis{a.size + 2 * a.padding - a.span() + 1, a.kernel, 1, a.span() - 1 - a.padding, a.dilation};
  };
  Conv t{s.batch, s.groups, s.filters, s.channels, transposed(s.rows), transposed(s.cols)};
  Index cols = s.cols.out(), width = t.cols.size;
  auto spread = [&](Index plane, Index row, float* to) {
    if (s.rows.stride == 1) dy(plane, row, to);
    else if (row % s.rows.stride == 0) dy(plane, row / s.rows.stride, to);
    else return zero_row(to, width);
    if (s.cols.stride == 1) return;
    std::fill(to + cols, to + width, 0.0f);
    for (Index j = cols - 1; j > 0; j--) to[j * s.cols.stride] = std::exchange(to[j], 0.0f);
  };
  plain_conv(t, spread, flip_weights(s, w).data(), nullptr, dx);
}

}  // namespace

void conv2d(const Conv& s, const float* x, const float* w, const float* bias, float* y) {
  plain_conv(s, PlainRows{x, s.rows.size, s.cols.size}, w, bias, y);
}

void conv2d_relu_pool(const Conv& s, const float* x, const float* w, const float* bias, float* y, uint8_t* choice) {
  for_bands(s, 2, PlainRows{x, s.rows.size, s.cols.size}, w, bias, [&](const Band& band) {
    for (Index cell = 0; cell < band.cells; cell += kLanes)
      for_tiles<kRows>(0, band.filters, [&](Index filter, auto r) {
        pooled_tile<decltype(r)::value>(band, filter, cell, y, choice);
      });
  });
}

void conv2d_input_grad(const Conv& s, const float* dy, const float* w, float* dx) {
  input_grad(s, PlainRows{dy, s.rows.out(), s.cols.out()}, w, dx);
}

void conv2d_relu_pool_input_grad(const Conv& s, const float* dy, const uint8_t* choice, const float* w, float* dx) {
  input_grad(s, UnpooledRows{pooled_grad(s, dy, choice), s.rows.out(), s.cols.out()}, w, dx);
}

}  // namespace layerlab
