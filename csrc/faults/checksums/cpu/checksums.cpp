// A task is a stretch of one row of the output. Vectors run across its pixels.
#include <algorithm>
#include <array>
#include <mutex>

#include "common/cpu/choice.h"
#include "common/cpu/runtime.h"
#include "common/floats.h"
#include "conv/cpu/arithmetic.h"
#include "faults/checksums/args.h"

namespace highway_ext::faults::checksums::cpu {
namespace {

constexpr int kStretch = 64;
constexpr int64_t kValuesForAThread = 1 << 15;

struct Stretch {
  int image, y, x, pixels;
  bool has_alarm;
};

template <typename T>
class Checker {
 public:
  explicit Checker(const CheckArgs& args) : args_(args) {}

  HIGHWAY_INLINE void operator()(Stretch& stretch) const {
    Shares total;
    for (int number = 0; number < args_.runs() + args_.output_runs(); ++number) {
      Shares own;
      if (number < args_.runs()) {
        add_input(stretch, number, own);
      } else {
        add_output(stretch, number - args_.runs(), own);
      }
      for (int i = 0; i < stretch.pixels; ++i) {
        total.differences[i] += own.differences[i], total.slacks[i] += own.slacks[i];
      }
    }
    for (int i = 0; i < stretch.pixels; ++i) {
      stretch.has_alarm |= raises_alarm(args_, Share<Sum>{total.differences[i], total.slacks[i]});
    }
  }

 private:
  using Sum = AccType<T>;
  using Lanes = std::array<Sum, kStretch>;
  struct Shares {
    Lanes differences{}, slacks{};
  };

  HIGHWAY_INLINE void add_input(const Stretch& stretch, int number, Shares& own) const {
    const Images& input = args_.input;
    const int64_t step = args_.stride.x * input.column_stride;
    for (int row = 0; row < args_.taps.y; ++row) {
      const int y = stretch.y * args_.stride.y - args_.padding.y + row * args_.dilation.y;
      if (y < 0 || y >= input.height) continue;
      for (int column = 0; column < args_.taps.x; ++column) {
        const int x = stretch.x * args_.stride.x - args_.padding.x + column * args_.dilation.x;
        const int first = ceil_div(std::max(-x, 0), args_.stride.x);
        const int end =
            std::min(ceil_div(std::max(input.width - x, 0), args_.stride.x), stretch.pixels);
        if (first >= end) continue;
        const int64_t tap = (int64_t{number} * args_.taps.y + row) * args_.taps.x + column;
        const Sum* weights = static_cast<const Sum*>(args_.expected) + tap * args_.run;
        const T* values =
            reinterpret_cast<const T*>(input.data) +
            input.index(stretch.image, number * args_.run, y, x + first * args_.stride.x);
        Lanes peaks{};
        for (int channel = 0; channel < args_.run; ++channel) {
          const Sum weight = weights[channel];
          const T* plane = values + channel * input.channel_stride;
          for (int i = first; i < end; ++i) {
            const Sum value = to_acc(plane[(i - first) * step]);
            own.differences[i] = std::fma(value, weight, own.differences[i]);
            peaks[i] = std::max(peaks[i], std::fabs(value));
          }
        }
        const Sum slack = static_cast<const Sum*>(args_.slack)[tap];
        for (int i = first; i < end; ++i) own.slacks[i] = std::fma(peaks[i], slack, own.slacks[i]);
      }
    }
  }

  HIGHWAY_INLINE void add_output(const Stretch& stretch, int number, Shares& own) const {
    const Images& output = args_.output;
    Lanes sizes{};
    for (int channel = 0; channel < args_.output_run; ++channel) {
      const T* values =
          reinterpret_cast<const T*>(output.data) +
          output.index(stretch.image, number * args_.output_run + channel, stretch.y, stretch.x);
      for (int i = 0; i < stretch.pixels; ++i) {
        const Sum value = to_acc(values[i * output.column_stride]);
        own.differences[i] -= value, sizes[i] += std::fabs(value);
      }
    }
    if constexpr (sizeof(T) == 2) {
      const Sum narrowing = static_cast<const Sum*>(args_.constants)[kNarrowing];
      // As an fma, the product cannot be fused with the addition that follows.
      for (int i = 0; i < stretch.pixels; ++i)
        own.slacks[i] = std::fma(sizes[i], narrowing, Sum{0});
    }
  }

  const CheckArgs& args_;
};

void check_stretch(const CheckArgs& args, Stretch& stretch) {
  with_instruction_set(instruction_set(), [&](auto target) {
    dispatch_dtype(args.dtype,
                   [&](auto element) { target.run(Checker<decltype(element)>(args), stretch); });
  });
}

}  // namespace

void check(const CheckArgs& args) {
  const Images& output = args.output;
  const int across = ceil_div(output.width, kStretch);
  const int64_t values =
      int64_t{std::min(output.width, kStretch)} *
      (int64_t{args.input.channels} * args.taps.y * args.taps.x + output.channels);
  std::mutex raising;
  parallel_for(0, int64_t{output.batch} * output.height * across, kValuesForAThread / values + 1,
               [&](int64_t begin, int64_t end) {
                 const conv::cpu::DefaultArithmetic arithmetic;
                 for (int64_t task = begin; task < end; ++task) {
                   const auto line = static_cast<int>(task / across);
                   const auto x = static_cast<int>(task % across * kStretch);
                   Stretch stretch{line / output.height, line % output.height, x,
                                   std::min(kStretch, output.width - x), false};
                   check_stretch(args, stretch);
                   if (!stretch.has_alarm) continue;
                   const std::lock_guard lock(raising);
                   args.alarms[stretch.image] = true;
                 }
               });
}

}  // namespace highway_ext::faults::checksums::cpu
