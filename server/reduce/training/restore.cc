#include "server/reduce/training/restore.h"

#include "absl/strings/strip.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"

namespace gradwire::server {

absl::Status CheckRestore(const RestoreOrder& order) {
  GW_RETURN_IF_ERROR(CheckName("worker", order.worker));
  GW_RETURN_IF_ERROR(CheckNumber("steps", order.steps.value_or(0)));
  GW_RETURN_IF_ERROR(CheckNumber("refreshes", order.refreshes));
  return CheckSchedule(order.schedule);
}

absl::StatusOr<StateAndValues> SplitValues(const Bundle& sent) {
  const auto state = std::make_shared<Layout>();
  const auto values = std::make_shared<Layout>();
  StateAndValues split{{state}, {values}};
  for (size_t i = 0; i < sent.tensors.size(); ++i) {
    TensorSpec spec = (*sent.layout)[i].spec;
    const bool is_value = spec.name.starts_with(kValuePrefix);
    if (is_value) {
      spec.name.erase(0, kValuePrefix.size());
      spec.alias_of = std::string(absl::StripPrefix(spec.alias_of, kValuePrefix));
    }
    GW_RETURN_IF_ERROR((is_value ? values : state)->Add(std::move(spec)));
    (is_value ? split.values : split.state).tensors.push_back(sent.tensors[i]);
  }
  return split;
}

absl::StatusOr<Bundle> AppendValues(Bundle state, const Bundle& values) {
  const auto layout = std::make_shared<Layout>(*state.layout);
  for (size_t i = 0; i < values.tensors.size(); ++i) {
    TensorSpec spec = (*values.layout)[i].spec;
    spec.name.insert(0, kValuePrefix);
    if (!spec.alias_of.empty()) spec.alias_of.insert(0, kValuePrefix);
    GW_RETURN_IF_ERROR(layout->Add(std::move(spec)));
    state.tensors.push_back(values.tensors[i]);
  }
  return Bundle{layout, std::move(state.tensors)};
}

}  // namespace gradwire::server
