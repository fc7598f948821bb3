// One thread's working memory, and what it does with a task.
#pragma once

#include <type_traits>

#include "common/floats.h"
#include "conv/cpu/operands.h"

namespace highway_ext::conv::cpu {

template <typename Target, typename T>
class Worker {
 public:
  using Sum = AccType<T>;
  static constexpr int kPixelUnit = Accumulate<Target, Sum>::kPixels;

  explicit Worker(const ConvolveArgs& args) : operands_(args), args_(args) {}

  void run(const Task& task) {
    const int steps = args_.steps(), group_channels = args_.output.channels / args_.groups;
    const Range all_steps{task.channels.first / group_channels * steps,
                          ceil_div(task.channels.end, group_channels) * steps};
    operands_.begin(task.pixels, round_up(task.pixels.size(), kPixelUnit));
    for (int first = all_steps.first; first < all_steps.end; first += kChunkSteps) {
      const Range chunk = all_steps.within({first, first + kChunkSteps});
      Target::run([&]() __attribute__((always_inline)) { operands_.gather(chunk); });
      for (int group = first / steps; group * steps < chunk.end; ++group) {
        const Range shared = chunk.within({group * steps, (group + 1) * steps});
        accumulate(task,
                   task.channels.within({group * group_channels, (group + 1) * group_channels}),
                   {shared.first - group * steps, shared.end - group * steps},
                   operands_.rows() + (shared.first - first));
      }
    }
    Target::run([&]() __attribute__((always_inline)) {
      add_bias(task);
      store(task);
    });
  }

 private:
  void accumulate(const Task& task, Range channels, Range steps, const Row<Sum>* operands) {
    MicroTile<Sum> tile{.operands = operands,
                        .weights = weights_,
                        .weight_pitch = kChunkSteps,
                        .sums = nullptr,
                        .channels = 0,
                        .steps = steps.size(),
                        .pixels = task.pixels.size(),
                        .fresh = steps.first == 0};
    for (int first = channels.first; first < channels.end; first += kMicroTileChannels) {
      const Range part = channels.within({first, first + kMicroTileChannels});
      tile.sums = sums_ + (first - task.channels.first);
      tile.channels = part.size();
      if (std::is_same_v<T, Sum> && filters_are_contiguous()) {
        tile.weight_pitch = args_.weight.batch_stride;
        tile.weights = reinterpret_cast<const Sum*>(args_.weight.data) + first * tile.weight_pitch +
                       steps.first;
      } else {
        Target::run([&]() __attribute__((always_inline)) { gather_weights(part, steps); });
      }
      Target::run(Accumulate<Target, Sum>{}, tile);
    }
  }

  HIGHWAY_INLINE bool filters_are_contiguous() const {
    const Images& weight = args_.weight;
    return (weight.width == 1 || weight.column_stride == 1) &&
           (weight.height == 1 || weight.row_stride == weight.width) &&
           (weight.channels == 1 || weight.channel_stride == int64_t{weight.height} * weight.width);
  }

  HIGHWAY_INLINE void gather_weights(Range channels, Range steps) {
    const Images& weight = args_.weight;
    const int taps = weight.height * weight.width, count = steps.size();
    const T* filters =
        reinterpret_cast<const T*>(weight.data) + channels.first * weight.batch_stride;
    if (filters_are_contiguous()) {
      for (int64_t channel = 0; channel < channels.size(); ++channel) {
        std::copy_n(filters + channel * weight.batch_stride + steps.first, count,
                    weights_ + channel * kChunkSteps);
      }
      return;
    }
    for (int start = 0; start < std::min(taps, count); ++start) {
      const int step = steps.first + start, tap = step % taps;
      const T* first =
          filters + weight.index(0, step / taps, tap / weight.width, tap % weight.width);
      for (int64_t channel = 0; channel < channels.size(); ++channel) {
        const T* source = first + channel * weight.batch_stride;
        for (int i = start; i < count; i += taps, source += weight.channel_stride) {
          weights_[channel * kChunkSteps + i] = *source;
        }
      }
    }
  }

  HIGHWAY_INLINE void add_bias(const Task& task) {
    if (args_.bias == nullptr) return;
    const int count = task.pixels.size();
    for (int channel = 0; channel < task.channels.size(); ++channel) {
      const Sum bias = reinterpret_cast<const T*>(args_.bias)[task.channels.first + channel];
      for (int pixel = 0; pixel < count; ++pixel) sums_[channel].pixels[pixel] += bias;
    }
  }

  HIGHWAY_INLINE void store(const Task& task) const {
    const Images& output = args_.output;
    const int area = output.height * output.width, channels = task.channels.size();
    for (int image = task.pixels.first / area; image * area < task.pixels.end; ++image) {
      const Range pixels = task.pixels.within({image * area, (image + 1) * area});
      const int first = pixels.first - task.pixels.first, count = pixels.size();
      T* __restrict corner =
          reinterpret_cast<T*>(output.data) +
          output.index(image, task.channels.first, 0, pixels.first - image * area);
      if (output.channel_stride == 1 && output.channels > 1) {
        for (int pixel = 0; pixel < count; ++pixel) {
          for (int channel = 0; channel < channels; ++channel) {
            corner[pixel * output.column_stride + channel] = sums_[channel].pixels[first + pixel];
          }
        }
      } else {
        for (int channel = 0; channel < channels; ++channel) {
          std::copy_n(sums_[channel].pixels + first, count,
                      corner + channel * output.channel_stride);
        }
      }
    }
  }

  Operands<T, Sum> operands_;
  Row<Sum> sums_[kTileChannels];
  Sum weights_[kMicroTileChannels * kChunkSteps];
  const ConvolveArgs& args_;
};

}  // namespace highway_ext::conv::cpu
