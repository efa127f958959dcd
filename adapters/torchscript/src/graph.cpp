// Digests are taken of the source that torch prints for its archives. Unlike the IR, that text
// survives a save and a load, and holds no source locations.

#include "graph.hpp"

#include <ATen/core/enum_type.h>
#include <openssl/sha.h>
#include <torch/csrc/jit/serialization/python_print.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "slots.hpp"

namespace stepkeep::torchscript {
namespace {

/// The first 64 bits of the SHA-256, in hex: enough against accidents, and short in a message.
std::string digest(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> hash{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), hash.data());
  std::ostringstream hex;
  hex << std::hex;
  for (std::size_t i = 0; i < 8; ++i) hex << hash[i] / 16 << hash[i] % 16;
  return hex.str();
}

std::string describe_tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  const auto plain = tensor.is_quantized() ? tensor.dequantize() : tensor.detach().to_dense();
  const auto values = plain.cpu().resolve_conj().resolve_neg().contiguous();
  return c10::str(tensor.scalar_type(), tensor.sizes(),
                  digest({static_cast<const char*>(values.const_data_ptr()), values.nbytes()}));
}

/// A constant that the printed code only refers to, such as a tensor or text beyond ASCII.
std::string describe_constant(const c10::IValue& constant) {
  std::ostringstream text;
  constant.repr(text, [](std::ostream& out, const c10::IValue& part) {
    if (part.isTensor()) out << describe_tensor(part.toTensor());
    if (part.isObject()) {
      out << short_name(*part.type());
      if (is_opaque_class(*part.type())) return true;
      for (const auto& member : part.toObjectRef().slots()) out << ' ' << describe_constant(member);
    }
    return part.isTensor() || part.isObject();
  });
  return text.str();
}

/// torch prints an enum's members by their qualified name, past any type printer, and lays out
/// its lines by that name's length. This gives each a type that is named after its value.
c10::IValue with_anonymous_enums(const c10::IValue& value) {
  if (value.isEnum()) {
    const auto member = value.toEnumHolder();
    const auto name = "Enum" + digest(c10::str(member->value()));
    const auto type = c10::EnumType::create(name, member->type()->getValueType(), {}, {});
    return c10::IValue(
        c10::make_intrusive<c10::ivalue::EnumHolder>(type, member->name(), member->value()));
  }
  if (value.isTuple()) {
    return c10::ivalue::Tuple::createNamed(
        c10::fmap(value.toTupleRef().elements(), with_anonymous_enums), value.toTupleRef().type());
  }
  if (!value.isList()) return value;
  const c10::impl::GenericList list(value.toList().elementType());
  for (const auto& element : value.toListRef()) list.push_back(with_anonymous_enums(element));
  return list;
}

void for_each_node(torch::jit::Block& block, const std::function<void(torch::jit::Node&)>& visit) {
  for (auto* node : block.nodes()) {
    visit(*node);
    for (auto* inner : node->blocks()) for_each_node(*inner, visit);
  }
}

void anonymize_enums(torch::jit::Node& node) {
  const auto value = c10::attr::value;
  if (node.hasAttribute(value) && node.kindOf(value) == torch::jit::AttributeKind::ival) {
    node.ival_(value, with_anonymous_enums(node.ival(value)));
  }
}

c10::FunctionSchema with_anonymous_defaults(const c10::FunctionSchema& schema) {
  auto arguments = schema.arguments();
  for (auto& argument : arguments) {
    if (const auto fallback = argument.default_value()) {
      argument = {argument.name(), argument.type(), argument.N(), with_anonymous_enums(*fallback),
                  argument.kwarg_only()};
    }
  }
  return schema.cloneWithArguments(arguments);
}

/// Digests code. A qualified name tells which Python module something came from, and how many
/// namesakes were compiled before it, so the digest of its definition takes its place.
class Digests {
 public:
  std::string of_function(const torch::jit::Function& function) {
    auto& known = known_[&function];
    if (!known.empty()) return known;
    const auto graph = torch::jit::toGraphFunction(function).graph()->copy();
    for_each_node(*graph->block(), anonymize_enums);
    torch::jit::GraphFunction copy(function.qualname(), graph, nullptr);
    copy.setSchema(with_anonymous_defaults(function.getSchema()));
    auto parts = of_printed([&](auto& printer) { printer.printFunction(copy); });
    // The code may use an object without ever spelling its class.
    std::set<std::string> classes;
    for_each_node(*graph->block(), [&](const torch::jit::Node& node) {
      for (const auto* output : node.outputs()) add_classes(*output->type(), classes);
    });
    for (const auto& each : classes) parts += each;
    return known = digest(parts);
  }

 private:
  void add_classes(const c10::Type& type, std::set<std::string>& digests) {
    if (type.kind() != c10::TypeKind::ClassType) {
      for (const auto& inner : type.containedTypes()) add_classes(*inner, digests);
    } else if (const auto found = of_type(type)) {
      digests.insert(*found);
    }
  }

  std::optional<std::string> of_type(const c10::Type& type) {
    const auto named = as_named(type);
    if (!named || is_opaque_class(type)) return std::nullopt;
    if (type.is_module()) return "Module";  // Its methods have digests of their own.
    // A class mentions itself, and finds this placeholder then.
    const auto [known, is_new] = known_.emplace(&type, "Self");
    if (is_new) known->second = of_definition(named);
    return known->second;
  }

  std::string of_definition(const c10::NamedTypePtr& type) {
    if (const auto function = type->cast<c10::FunctionType>()) {
      return of_function(*function->function());
    }
    if (const auto script_class = type->cast<c10::ClassType>()) {
      std::string methods;
      for (const auto* method : script_class->methods()) methods += of_function(*method);
      return digest(methods);
    }
    return of_printed([&](auto& printer) { printer.printNamedType(type); });
  }

  template <class Print>
  std::string of_printed(const Print& print) {
    std::vector<c10::IValue> constants;
    torch::jit::PrintDepsTable used;
    torch::jit::PythonPrint printer(constants, used,
                                    [this](const c10::Type& type) { return of_type(type); });
    print(printer);
    auto text = printer.str();
    for (const auto& constant : constants) text += describe_constant(constant) + '\n';
    return digest(text);
  }

  std::map<const void*, std::string> known_;  ///< By the address of a function or a type.
};

}  // namespace

boost::json::object method_digests(const torch::jit::Module& module) {
  Digests digests;
  boost::json::object result;
  const auto add_hooks = [&](const std::string& name, const auto& hooks) {
    for (std::size_t i = 0; i < hooks.size(); ++i) {
      result[c10::str(name, '[', i, ']')] = digests.of_function(*hooks[i]);
    }
  };
  const auto add_module = [&](const std::string& prefix, const c10::ClassType& type) {
    for (const auto* method : type.methods()) {
      result[prefix + method->name()] = digests.of_function(*method);
    }
    add_hooks(prefix + "forward_pre_hooks", type.getForwardPreHooks());
    add_hooks(prefix + "forward_hooks", type.getForwardHooks());
  };
  add_module("", *module.type());
  for (const auto& child : slots_of(module, Slot::Kind::module)) {
    add_module(child.name + ".", *child.value().toObjectRef().type());
  }
  return result;
}

}  // namespace stepkeep::torchscript
