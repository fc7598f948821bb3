// Histograms and histogram matching. They refuse a tensor that autograd would have to track.
//
// `dim` lists the dimensions that hold samples; by default all. Every other position is a row.
// A mask is bool or uint8, is broadcast to its tensor, and is not zero where a sample takes part.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace highway_ext {

struct HistogramOptions {
  using Range = std::pair<double, double>;

  TORCH_ARG(int64_t, bins) = 256;
  TORCH_ARG(std::optional<Range>, range);  // by default, each row's own finite extremes
  TORCH_ARG(std::vector<int64_t>, dim);
  TORCH_ARG(at::Tensor, mask);
  TORCH_ARG(std::optional<double>, nodata);  // a value that is not counted
};

struct Histogram {
  at::Tensor counts;     // [rows..., bins], int64
  at::Tensor low, high;  // [rows...], float64
};

// The function's name is also that of a namespace inside the library, so it needs one of its own.
inline namespace counting {

// Counts each row of `x` in equal bins, of which the last is closed. NaN is not counted.
Histogram histogram(const at::Tensor& x, const HistogramOptions& options = {});

}  // namespace counting

struct MatchHistogramsOptions {
  TORCH_ARG(std::vector<int64_t>, dim);
  TORCH_ARG(std::optional<int64_t>, bins);  // by default the result is exact
  TORCH_ARG(std::string, ties) = "keep";    // or "split", which ranks equal values apart
  TORCH_ARG(at::Tensor, mask);
  TORCH_ARG(at::Tensor, reference_mask);
  TORCH_ARG(std::optional<double>, nodata);  // a value that takes no part, as NaN takes none
  TORCH_ARG(double, strength) = 1;           // from 0, which gives `x`, to 1
  // Or "keep", which leaves a row as it is if its reference has no sample.
  TORCH_ARG(std::string, empty) = "error";
  TORCH_ARG(std::optional<at::ScalarType>, dtype);  // of the result; by default that of `x`
};

// Gives each row of `x` the distribution of the reference's row, keeping its samples' order.
// The reference lines up from the right, and its rows are broadcast to those of `x`. An integer
// result that would flatten the reference is an error, which `dtype` avoids.
at::Tensor match_histograms(const at::Tensor& x, const at::Tensor& reference,
                            const MatchHistogramsOptions& options = {});

}  // namespace highway_ext
