#include "weights/export_values.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "format/dtype.hpp"
#include "format/ties.hpp"
#include "tensor/convert.hpp"
#include "tensor/health.hpp"
#include "tensor/tensor_bytes.hpp"
#include "tensor/watch_reads.hpp"
#include "weights/rearrange.hpp"

namespace stepkeep {
namespace {

bool is_rounded_by(const ExportJob& job, const Tensor& tensor) {
  return job.dtype != ExportType::none && is_convertible(tensor.dtype);
}

DType export_dtype(const ExportJob& job) {
  return job.dtype == ExportType::bf16 ? DType::bf16 : DType::f16;
}

/// Returns the names of the tensors that would overflow.
std::set<std::string> check_values(const ExportJob& job, const CapturedItem& item,
                                   std::size_t threads, const Progress& progress) {
  const FilePlan as_a_file{.name = item_label(item.name),
                           .head = "",
                           .is_model = item.is_model(),
                           .non_finite_at_start = item.non_finite_at_start};
  const auto& tensors = item.state.tensors;
  const auto first = first_of_ties(tensors);
  std::vector<char> overflows(tensors.size());
  parallel_for(tensors.size(), threads, [&](std::size_t index) {
    if (first[index] != index) return;
    auto tensor = tensors[index];
    if (tensor.role == Role::other && !item.is_model()) tensor.role = Role::buffer;
    const bool may_overflow = is_rounded_by(job, tensor) && tensor.dtype != export_dtype(job) &&
                              !had_nan_at_start(item, tensor.name);
    HealthCheck health(as_a_file);
    std::vector<std::byte> block;
    for (std::size_t offset = 0; offset < tensor.bytes(); offset += tensor_block_bytes) {
      const auto bytes = std::min(tensor_block_bytes, tensor.bytes() - offset);
      if (is_float(tensor.dtype)) {
        block.resize(bytes);
        tensor.read(offset, block);
        health.add(tensor, block);
      }
      if (!health.unhealthy().empty()) refuse_diverged(job.manifest.step, health.unhealthy());
      if (may_overflow && would_overflow(tensor.dtype, block, export_dtype(job)))
        overflows[index] = 1;
      if (progress) progress(bytes);
    }
  });
  std::set<std::string> names;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (overflows[first[i]] != 0) names.insert(tensors[i].name);
  }
  return names;
}

/// Returns the published tensors that have elements of the `overflowing` ones.
std::set<std::string> use_published_names(CapturedItem& item, const ExportPlan& plan,
                                          const std::set<std::string>& overflowing) {
  auto published = to_published(item.state.tensors, plan);
  const auto at_start = std::exchange(item.non_finite_at_start, {});
  item.state.tensors.clear();
  std::set<std::string> wide;
  for (auto& [tensor, sources] : published) {
    for (const auto& source : sources) {
      if (overflowing.contains(source)) wide.insert(tensor.name);
      if (at_start.contains(source) && at_start.at(source).nans > 0)
        item.non_finite_at_start[tensor.name] = at_start.at(source);
    }
    item.state.tensors.push_back(std::move(tensor));
  }
  return wide;
}

/// Tied tensors share one Converter, and so stay tied.
void round_floats(const ExportJob& job, CapturedItem& item, const std::set<std::string>& wide) {
  auto& tensors = item.state.tensors;
  const auto first = first_of_ties(tensors);
  std::vector<std::shared_ptr<const Converter>> converters(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    auto& tensor = tensors[i];
    if (first[i] == i && is_rounded_by(job, tensor) && tensor.dtype != export_dtype(job) &&
        !wide.contains(tensor.name) && !had_nan_at_start(item, tensor.name)) {
      converters[i] = std::make_shared<Converter>(tensor, export_dtype(job));
    }
    if (converters[first[i]]) tensor = Converter::view(tensor, converters[first[i]]);
  }
}

}  // namespace

bool had_nan_at_start(const CapturedItem& item, const std::string& tensor) {
  const auto found = item.non_finite_at_start.find(tensor);
  return found != item.non_finite_at_start.end() && found->second.nans > 0;
}

void refuse_diverged(Step step, const std::string& finding) {
  fail(ErrorCode::unhealthy, "step ", step, " was not exported: there is ", printable(finding),
       ". Export an earlier checkpoint");
}

std::vector<std::string> prepare_values(ExportJob& job, std::size_t threads) {
  std::uint64_t bytes = 0;
  for (const auto& item : job.items) bytes += distinct_bytes(item.state.tensors);
  const auto progress = job.begin_stage("checking", bytes);
  std::vector<std::string> kept_wide;
  for (auto& item : job.items) {
    auto wide = check_values(job, item, threads, progress);
    for (const auto& name : wide) kept_wide.push_back(cat(item.name, '.', name));
    if (item.name == job.model.item && job.model.plan.adapters.empty())
      wide = use_published_names(item, job.model.plan, wide);
    round_floats(job, item, wide);
  }
  return kept_wide;
}

}  // namespace stepkeep
