// Records the kernels that the int8 operators run in this thread, and the memory that they use.
// tape.h says what for.
#pragma once

#include <ATen/core/Tensor.h>

#include <variant>
#include <vector>

#include "common/dispatch.h"
#include "int8/layers/args.h"

namespace highway_ext::int8 {

using Work = std::variant<ConvolveArgs, layers::Layer>;

// One of a Work's pointers.
struct Operand {
  size_t field;    // the pointer's offset within the Work
  bool is_images;  // whether it starts a TypedImages
  size_t buffer;
  int64_t offset;  // within the buffer
};

struct Call {
  Work work;
  std::vector<Operand> operands;

  const std::byte*& pointer(const Operand& operand) {
    return *reinterpret_cast<const std::byte**>(reinterpret_cast<std::byte*>(&work) +
                                                operand.field);
  }
  TypedImages& images(const Operand& operand) {
    return reinterpret_cast<TypedImages&>(pointer(operand));
  }
};

struct Buffer {
  enum class Kind : uint8_t { kInput, kConstant, kInner, kOutput };

  Kind kind;
  int64_t bytes;
  at::DimVector sizes;     // as it was allocated
  const std::byte* start;  // Only a constant's lasts, and only while its owner keeps it.
};

// A result, as a view of a buffer.
struct View {
  size_t buffer;
  at::DimVector sizes, strides;
  int64_t offset;  // in elements
  at::TensorOptions options;
};

// The first buffers are the inputs, in their order.
struct Recording {
  std::vector<Buffer> buffers;
  std::vector<Call> calls;
  std::vector<View> outputs;
};

class Recorder {
 public:
  // Records from now until it is destroyed.
  explicit Recorder(at::TensorList inputs);
  Recorder(const Recorder&) = delete;
  ~Recorder();

  // Returns nothing if a kernel or an output used memory that other code wrote, if inputs overlap,
  // or if there are several devices.
  std::optional<Recording> finish(at::TensorList outputs);

  // The operators call these three, which record only if there is a Recorder.
  static void note_new(const at::Tensor& tensor);
  static void note_constant(const at::Tensor& tensor);

  template <typename Args>
  static void run(at::Device device, const Args& args) {
    run_kernel(device, args);
    if (Recorder* recorder = current()) recorder->add_call(device, args);
  }

 private:
  static Recorder*& current();
  void add_buffer(const at::Tensor& tensor, Buffer::Kind kind);
  void add_call(at::Device device, const Work& work);
  std::optional<size_t> buffer_at(const std::byte* address) const;

  Recording recording_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;  // of each buffer
  std::optional<at::Device> device_;
  Recorder* outer_;
  bool is_sound_ = true;
};

}  // namespace highway_ext::int8
