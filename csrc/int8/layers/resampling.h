// Operations that move pixels: upsampling, padding, and a transposed convolution's interleaving.
#pragma once

#include "int8/layers/coding.h"
#include "int8/layers/indices.h"

namespace highway_ext::int8::layers {

// Copies the runs that `Source` reads. With one run for each thread, too few loads would be in
// flight. So the runs are cut into equal ranges, and an item loads from each before it stores any.
template <int kRun, typename Source>
struct Gather {
  static constexpr int kRanges = 4;

  Source source;
  Grid<kRun> grid{source.args.input, source.args.output};
  uint32_t runs = runs_of(source.args.output, kRun), items = ceil_div(runs, kRanges);

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    Run<kRun> held[kRanges];
    uint32_t targets[kRanges];
    HIGHWAY_UNROLL
    for (int range = 0; range < kRanges; ++range) {
      const uint32_t run = item + range * items;
      const auto place = grid.place_of(run < runs ? run : item);
      held[range] = source.read(grid, place);
      targets[range] = place.target;
    }
    HIGHWAY_UNROLL
    for (int range = 0; range < kRanges; ++range) {
      if (item + range * items < runs) held[range].store(source.args.output.data + targets[range]);
    }
  }
};

struct Nearest {
  UpsampleArgs args;

  HIGHWAY_INLINE int nearest(int position, float step, int extent) const {
    const float source = unfused_product(static_cast<float>(position) + args.offset, step);
    return smaller(static_cast<int>(source), extent - 1);
  }

  template <int kRun>
  HIGHWAY_INLINE Run<kRun> read(const Grid<kRun>& grid,
                                const typename Grid<kRun>::Place& place) const {
    const int y = nearest(place.y, args.row_step, grid.height);
    const int x = nearest(place.x, args.column_step, grid.width);
    return Run<kRun>::load(args.input.data + grid.offset_of(place, y, x));
  }
};

struct Rearranged {
  RearrangeArgs args;
  Divisor rows{args.phases.y}, columns{args.phases.x};

  template <int kRun>
  HIGHWAY_INLINE Run<kRun> read(const Grid<kRun>& grid,
                                const typename Grid<kRun>::Place& place) const {
    const int top = place.y - args.padding.y, left = place.x - args.padding.x;
    const auto y = rows.divide(larger(top, 0)), x = columns.divide(larger(left, 0));
    Run<kRun> run;
    HIGHWAY_UNROLL
    for (uint32_t& word : run.words) word = (args.fill & 255) * 0x01010101U;
    if (top >= 0 && left >= 0 && y.quotient < grid.height && x.quotient < grid.width) {
      const uint32_t phase = (y.remainder * args.phases.x + x.remainder) * args.output.channels;
      run = Run<kRun>::load(args.input.data +
                            (grid.offset_of(place, y.quotient, x.quotient) + phase));
    }
    return run;
  }
};

// The output is encoded as the input is, so the zero point plays no part.
template <int kRun>
struct Bilinear {
  struct Neighbours {
    int first, second;
    float share;  // the second's
  };

  BilinearArgs args;
  Grid<kRun> grid{args.input, args.output};
  Decoder decode{args.input.type, 0};
  uint32_t items = runs_of(args.output, kRun);

  HIGHWAY_INLINE Neighbours around(int position, float step, int extent) const {
    const float exact =
        unfused_product(static_cast<float>(position) + args.offset, step) - args.offset;
    const float source = clamp(exact, 0.0F, static_cast<float>(extent - 1));
    const int first = smaller(static_cast<int>(source), extent - 1);
    return {first, smaller(first + 1, extent - 1), source - static_cast<float>(first)};
  }

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    const auto place = grid.place_of(item);
    const Neighbours y = around(place.y, args.row_step, grid.height);
    const Neighbours x = around(place.x, args.column_step, grid.width);
    Run<kRun> corners[4], result{};
    HIGHWAY_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t offset =
          grid.offset_of(place, i < 2 ? y.first : y.second, i % 2 != 0 ? x.second : x.first);
      corners[i] = Run<kRun>::load(args.input.data + offset);
    }
    HIGHWAY_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float upper = between(decode(corners[0], i), decode(corners[1], i), x.share);
      const float lower = between(decode(corners[2], i), decode(corners[3], i), x.share);
      result.set_byte(i, rounded_byte(between(upper, lower, y.share), 0));
    }
    result.store(args.output.data + place.target);
  }

  HIGHWAY_INLINE static float between(float first, float second, float share) {
    return fmaf(second - first, share, first);
  }
};

}  // namespace highway_ext::int8::layers
