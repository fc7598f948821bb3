#include "int8/tape.h"

#include <ATen/DeviceGuard.h>
#include <ATen/ops/empty.h>

#include <map>

#include "common/tensors.h"
#include "int8/joining_in_place.h"
#include "int8/timing.h"

namespace highway_ext::int8 {
namespace {

constexpr int kBufferAlignment = 512;  // as torch's own allocator has it

// Hands out the lowest offsets that are free.
class FreeList {
 public:
  int64_t take(int64_t bytes) {
    int64_t start = 0;
    for (const auto& [first, end] : taken_) {
      if (first - start >= bytes) break;
      start = end;
    }
    taken_[start] = start + round_up(bytes, kBufferAlignment);
    return start;
  }

  void give_back(int64_t offset) { taken_.erase(offset); }

 private:
  std::map<int64_t, int64_t> taken_;
};

}  // namespace

Tape::Tape(Recording recording) : recording_(std::move(recording)) {
  join_in_place(recording_);
  lay_out_memory();
  plans_.resize(recording_.calls.size());
}

void Tape::lay_out_memory() {
  const std::vector<Buffer>& buffers = recording_.buffers;
  std::vector<int> uses(buffers.size());
  for (const Call& call : recording_.calls) {
    for (const Operand& operand : call.operands) ++uses[operand.buffer];
  }
  offsets_.assign(buffers.size(), -1);
  FreeList memory;
  for (const Call& call : recording_.calls) {
    for (const Operand& operand : call.operands) {
      const Buffer& buffer = buffers[operand.buffer];
      if (buffer.kind != Buffer::Kind::kInner || offsets_[operand.buffer] >= 0) continue;
      offsets_[operand.buffer] = memory.take(buffer.bytes);
      bytes_ = std::max(bytes_, offsets_[operand.buffer] + buffer.bytes);
    }
    for (const Operand& operand : call.operands) {
      if (--uses[operand.buffer] == 0) memory.give_back(offsets_[operand.buffer]);
    }
  }
}

std::vector<at::Tensor> Tape::run(at::TensorList inputs) {
  const at::TensorOptions options = recording_.outputs.front().options;
  const at::Device device = options.device();
  const c10::DeviceGuard device_guard(device);
  const std::vector<Buffer>& buffers = recording_.buffers;
  const at::Tensor block = at::empty({bytes_}, options.dtype(at::kByte));
  std::vector<const std::byte*> starts(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].kind == Buffer::Kind::kInput) starts[i] = bytes_of(inputs[i]);
    if (buffers[i].kind == Buffer::Kind::kConstant) starts[i] = buffers[i].start;
    if (offsets_[i] >= 0) starts[i] = bytes_of(block) + offsets_[i];
  }
  std::vector<at::Tensor> outputs;
  std::map<size_t, at::Tensor> owners;
  for (const View& view : recording_.outputs) {
    const auto [owner, is_new] = owners.try_emplace(view.buffer);
    if (is_new) owner->second = at::empty(buffers[view.buffer].sizes, view.options);
    starts[view.buffer] = bytes_of(owner->second);
    outputs.push_back(owner->second.as_strided(view.sizes, view.strides, view.offset));
  }

  const auto with_addresses = [&](Call& call) -> Work& {
    for (const Operand& operand : call.operands) {
      call.pointer(operand) = starts[operand.buffer] + operand.offset;
    }
    return call.work;
  };
#ifdef HIGHWAY_EXT_WITH_CUDA
  if (device.is_cuda()) {
    const CudaContext context = current_cuda_context();
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < plans_.size(); ++i) {
      Work& work = with_addresses(recording_.calls[i]);
      if (auto* args = std::get_if<ConvolveArgs>(&work)) {
        args->benchmarks = wants_timing();
        cuda::convolve(*args, context, plans_[i]);
      } else {
        run_on_cuda(std::get<layers::Layer>(work), context);
      }
    }
    return outputs;
  }
#endif
  for (Call call : recording_.calls) {  // Each is a copy, so that threads need not take turns.
    std::visit([](const auto& args) { run_on_cpu(args); }, with_addresses(call));
  }
  return outputs;
}

}  // namespace highway_ext::int8
