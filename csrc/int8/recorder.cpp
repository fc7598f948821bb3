#include "int8/recorder.h"

#include <ATen/EmptyTensor.h>

#include "common/tensors.h"

namespace highway_ext::int8 {
namespace {

// These call `see` with each pointer of a kernel's arguments, or with the TypedImages that has it.

template <typename Args, typename See>
void see_pointers(const Args& args, const See& see) {
  see(args.input, args.output);
}

template <typename See>
void see_pointers(const ConvolveArgs& args, const See& see) {
  see(args.input, args.output, args.residual, args.prepared, args.gain, args.shift);
}

template <typename See>
void see_pointers(const layers::QuantizeArgs& args, const See& see) {
  see(args.input, args.output, args.scale.values, args.found);
}

template <typename See>
void see_pointers(const layers::LayerNormArgs& args, const See& see) {
  see(args.input, args.output, args.weight, args.bias);
}

template <typename See>
void see_pointers(const layers::ClearArgs& args, const See& see) {
  see(args.data);
}

template <typename See>
void see_pointers(const layers::RestoreNanArgs& args, const See& see) {
  see(args.data, args.found);
}

template <typename See>
void see_pointers(const layers::JoinArgs& args, const See& see) {
  const layers::BatchNorm& norm = args.norm;
  see(args.output, args.residual, args.gate.data);
  see(norm.mean, norm.variance, norm.weight, norm.bias);
  for (int i = 0; i < args.count; ++i) see(args.pieces[i].images);
}

template <typename See>
void see_pointers(const layers::Layer& layer, const See& see) {
  std::visit([&](const auto& args) { see_pointers(args, see); }, layer);
}

}  // namespace

Recorder*& Recorder::current() {
  thread_local Recorder* recorder = nullptr;
  return recorder;
}

Recorder::Recorder(at::TensorList inputs) : outer_(std::exchange(current(), this)) {
  for (const at::Tensor& input : inputs) {
    add_buffer(input, Buffer::Kind::kInput);
    const Buffer& added = recording_.buffers.back();
    for (const Buffer& other : recording_.buffers) {
      is_sound_ &= &other == &added || added.start + added.bytes <= other.start ||
                   other.start + other.bytes <= added.start;
    }
  }
}

Recorder::~Recorder() { current() = outer_; }

void Recorder::note_new(const at::Tensor& tensor) {
  if (Recorder* recorder = current()) recorder->add_buffer(tensor, Buffer::Kind::kInner);
}

void Recorder::note_constant(const at::Tensor& tensor) {
  if (Recorder* recorder = current()) recorder->add_buffer(tensor, Buffer::Kind::kConstant);
}

void Recorder::add_buffer(const at::Tensor& tensor, Buffer::Kind kind) {
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  recording_.buffers.push_back(
      {kind, static_cast<int64_t>(bytes), at::DimVector(tensor.sizes()), bytes_of(tensor)});
  storages_.push_back(tensor.storage().getWeakStorageImpl());
}

std::optional<size_t> Recorder::buffer_at(const std::byte* address) const {
  for (size_t i = storages_.size(); i-- > 0;) {
    const Buffer& buffer = recording_.buffers[i];
    if (buffer.start <= address && address < buffer.start + buffer.bytes && !storages_[i].expired())
      return i;
  }
  return std::nullopt;
}

void Recorder::add_call(at::Device device, const Work& work) {
  is_sound_ &= device_.value_or(device) == device;
  device_ = device;
  Call call{work, {}};
  const auto add = [&](const auto& field) {
    const auto place =
        reinterpret_cast<const std::byte*>(&field) - reinterpret_cast<const std::byte*>(&call.work);
    Operand operand{static_cast<size_t>(place), std::is_class_v<std::decay_t<decltype(field)>>, 0,
                    0};
    const std::byte* address = call.pointer(operand);
    if (address == nullptr) return;
    const std::optional<size_t> buffer = buffer_at(address);
    is_sound_ &= buffer.has_value();
    if (!buffer) return;
    operand.buffer = *buffer;
    operand.offset = address - recording_.buffers[*buffer].start;
    call.operands.push_back(operand);
  };
  std::visit(
      [&](const auto& args) { see_pointers(args, [&](const auto&... all) { (add(all), ...); }); },
      call.work);
  recording_.calls.push_back(std::move(call));
}

std::optional<Recording> Recorder::finish(at::TensorList outputs) {
  for (const at::Tensor& output : outputs) {
    const std::optional<size_t> found =
        output.numel() > 0 ? buffer_at(bytes_of(output)) : std::nullopt;
    if (!found || recording_.buffers[*found].kind < Buffer::Kind::kInner) return std::nullopt;
    recording_.buffers[*found].kind = Buffer::Kind::kOutput;
    recording_.outputs.push_back({*found, at::DimVector(output.sizes()),
                                  at::DimVector(output.strides()), output.storage_offset(),
                                  output.options()});
  }
  if (!is_sound_ || outputs.empty() || outputs.front().device() != device_) return std::nullopt;
  return std::move(recording_);
}

}  // namespace highway_ext::int8
