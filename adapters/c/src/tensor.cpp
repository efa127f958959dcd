#include "tensor.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "boundary.hpp"

namespace stepkeep::c {
namespace {

static_assert(STEPKEEP_ROLE_PARAMETER == static_cast<int>(Role::parameter) &&
              STEPKEEP_ROLE_OPTIMIZER_STATE == static_cast<int>(Role::optimizer_state));

/// DLPack's type codes, of which older copies of its header lack some.
enum Code : std::uint8_t {
  signed_int = 0,
  unsigned_int = 1,
  ieee_float = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  float8_e4m3fn = 10,
  float8_e4m3fnuz = 11,
  float8_e5m2 = 12,
  float8_e5m2fnuz = 13,
  float8_e8m0fnu = 14,
  float4_e2m1fn = 17,
};

struct Equivalent {
  DType dtype;
  DLDataType type;
};

constexpr auto equivalents = std::to_array<Equivalent>({
    {DType::boolean, {boolean, 8, 1}},        {DType::u8, {unsigned_int, 8, 1}},
    {DType::i8, {signed_int, 8, 1}},          {DType::u16, {unsigned_int, 16, 1}},
    {DType::i16, {signed_int, 16, 1}},        {DType::u32, {unsigned_int, 32, 1}},
    {DType::i32, {signed_int, 32, 1}},        {DType::u64, {unsigned_int, 64, 1}},
    {DType::i64, {signed_int, 64, 1}},        {DType::f16, {ieee_float, 16, 1}},
    {DType::bf16, {bfloat, 16, 1}},           {DType::f32, {ieee_float, 32, 1}},
    {DType::f64, {ieee_float, 64, 1}},        {DType::c64, {complex, 64, 1}},
    {DType::f8_e4m3, {float8_e4m3fn, 8, 1}},  {DType::f8_e4m3fnuz, {float8_e4m3fnuz, 8, 1}},
    {DType::f8_e5m2, {float8_e5m2, 8, 1}},    {DType::f8_e5m2fnuz, {float8_e5m2fnuz, 8, 1}},
    {DType::f8_e8m0, {float8_e8m0fnu, 8, 1}}, {DType::f4_x2, {float4_e2m1fn, 4, 2}},
});

std::string label_of(const Tensor& tensor) { return "tensor '" + tensor.name + "'"; }

DType dtype_of(DLDataType type, const Tensor& tensor) {
  for (const auto& [dtype, known] : equivalents) {
    if (known.code == type.code && known.bits == type.bits && known.lanes == type.lanes)
      return dtype;
  }
  throw Error(ErrorCode::unsupported, "cannot store the " + label_of(tensor) +
                                          ": safetensors has no dtype for DLPack's code " +
                                          std::to_string(type.code) + " with " +
                                          std::to_string(type.bits) + " bits and " +
                                          std::to_string(type.lanes) + " lanes");
}

Device device_of(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost:
      return {};
    case kDLCUDA:
      return {.kind = Device::Kind::cuda, .index = device.device_id};
    default:
      return {.kind = Device::Kind::other, .index = device.device_id};
  }
}

class ThroughCallbacks final : public TensorAccess {
 public:
  explicit ThroughCallbacks(const stepkeep_tensor& given) : given_(given) {}

  void read(std::size_t offset, std::span<std::byte> out) const override {
    throw_if_error(given_.read(given_.owner, offset, out.data(), out.size()));
  }
  void write(std::size_t offset, std::span<const std::byte> in) const override {
    throw_if_error(given_.write(given_.owner, offset, in.data(), in.size()));
  }

 private:
  stepkeep_tensor given_;
};

}  // namespace

Tensor borrow(const stepkeep_tensor& given) {
  Tensor tensor;
  if (given.release != nullptr) tensor.owner = std::shared_ptr<void>(given.owner, given.release);
  tensor.name = required(given.name, "tensor name");
  const auto& view = given.view;
  // The core has the real limit. This one only keeps a wild count from being followed.
  if (view.ndim < 0 || view.ndim > 1024) refuse(label_of(tensor), "its ndim is out of range");
  if (view.ndim > 0 && view.shape == nullptr) refuse(label_of(tensor), "its shape is null");
  if (given.role < 0 || given.role > STEPKEEP_ROLE_OPTIMIZER_STATE)
    refuse(label_of(tensor), "its role is unknown");
  if ((given.read == nullptr) != (given.write == nullptr))
    refuse(label_of(tensor), "set both read and write, or neither");
  if ((given.whole == nullptr) != (given.offset == nullptr))
    refuse(label_of(tensor), "set both whole and offset, or neither");

  tensor.dtype = dtype_of(view.dtype, tensor);
  tensor.shape.assign(view.shape, view.shape + view.ndim);
  if (view.strides != nullptr) tensor.strides.assign(view.strides, view.strides + view.ndim);
  if (view.data != nullptr) tensor.data = static_cast<std::byte*>(view.data) + view.byte_offset;
  if (given.whole != nullptr) {
    tensor.slice = {.whole = Shape(given.whole, given.whole + view.ndim),
                    .offset = Shape(given.offset, given.offset + view.ndim)};
  }
  tensor.role = static_cast<Role>(given.role);
  tensor.device = device_of(view.device);
  tensor.device.stream = given.stream;
  if (given.read != nullptr) tensor.access = std::make_shared<ThroughCallbacks>(given);
  if (given.has_changed != nullptr)
    tensor.has_changed = std::bind_front(given.has_changed, given.owner);
  return tensor;
}

stepkeep_tensor describe(const Tensor& tensor) {
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the device is set below.
  stepkeep_tensor described{};
  described.name = tensor.name.c_str();
  described.view.device.device_type = kDLCPU;
  described.view.dtype = std::ranges::find(equivalents, tensor.dtype, &Equivalent::dtype)->type;
  described.view.ndim = static_cast<int>(tensor.shape.size());
  described.view.shape = const_cast<std::int64_t*>(tensor.shape.data());  // DLPack has no const.
  return described;
}

}  // namespace stepkeep::c

bool stepkeep_can_copy_cuda() { return stepkeep::can_copy_cuda(); }

stepkeep_error* stepkeep_tensor_digest(const stepkeep_tensor* tensor, uint64_t* digest) {
  using namespace stepkeep::c;
  return guarded([&] {
    const auto text = stepkeep::digest_of(borrow(read_struct(tensor, "tensor")));
    *required(digest, "digest") = std::hash<std::string>()(text);
  });
}
