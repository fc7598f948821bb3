// A reference on the host's side: samples that are yet to be prepared, or a prepared table.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "histogram/args.h"

namespace highway_ext::histogram {

// What is known of whether a prepared reference counts nodata among its samples.
enum class Screening : uint8_t {
  kScreened = 0,    // It does not.
  kTrusted = 1,     // A mask may have left it out, so a bin that could hold it is no evidence.
  kUnscreened = 2,  // Nothing has left it out.
};

Form checked_form(const char* caller, int64_t form);

// Returns an uninitialised [rows..., length] tensor on the device of `like`.
at::Tensor new_table(const at::Tensor& like, at::DimVector rows, int64_t length,
                     at::ScalarType dtype);

BinRule own_range(const char* caller, int64_t bins);

struct Prepared {
  at::Tensor table;  // These two are contiguous.
  at::Tensor summary;
  Form form;
  Element type;  // of the samples that it was made from

  const char* name = "reference";  // of the argument, for errors

  // Checks the shapes and dtypes of what may have been stored.
  static Prepared checked(const char* caller, const at::Tensor& table, const at::Tensor& summary,
                          int64_t form, at::ScalarType sample_dtype,
                          const char* name = "reference");

  // Returns it on `device`, without waiting for that.
  Prepared on(at::Device device) const;

  int64_t rows() const { return summary.numel() / 2; }

  // Describes it to the kernels. The caller fills in `rows` and `first_row`.
  Reference described() const;

  // Refuses a reference that counts `nodata`, or that an output of this type would flatten.
  void check_suits(const char* caller, Element output, std::optional<double> nodata,
                   Screening screening) const;
};

// Whether some reference with samples of this type would be flattened in the output's.
bool may_flatten(Element samples, Element output);

class Unprepared {
 public:
  Unprepared(const char* caller, const at::Tensor& tensor, const Samples& samples, Form form,
             std::optional<int64_t> bins);

  // `part` is some of the samples, whose rows have this shape.
  Prepared prepare(const Samples& part, const at::DimVector& rows) const;

  // How many rows' tables of counts take a few megabytes, or a small share of the samples' memory.
  int64_t rows_in_chunk() const;

 private:
  const at::Tensor& tensor_;
  Form form_;
  BinRule rule_{};  // Of levels, it has only the number.
};

// Refuses a stored reference that is damaged, or that counts `nodata`. It waits for the GPU.
void check_stored(const char* caller, const at::Tensor& table, const at::Tensor& summary,
                  int64_t form, at::ScalarType sample_dtype, std::optional<double> nodata,
                  Screening screening);

}  // namespace highway_ext::histogram
