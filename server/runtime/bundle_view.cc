#include "server/runtime/bundle_view.h"

#include <utility>

#include "common/base/status_macros.h"

namespace gradwire::server {

absl::Status ViewBuilder::Add(TensorSpec spec, Buffer values, bool exact) {
  GW_RETURN_IF_ERROR(layout_->Add(std::move(spec)));
  if (exact) exact_.push_back(size());
  tensors_.push_back(std::move(values));
  return absl::OkStatus();
}

absl::Status ViewBuilder::AddFrom(const BundleView& view, uint32_t index) {
  const Bundle& bundle = view.bundle->contents();
  return Add((*bundle.layout)[index].spec, bundle.tensors[index], view.IsExact(index));
}

BundleView ViewBuilder::BuildUnfinished(std::shared_ptr<SharedBundle> source) && {
  return {.bundle = std::make_shared<SharedBundle>(Bundle{layout_, std::move(tensors_)}),
          .selection = SelectAll(*layout_),
          .exact = std::make_shared<Selection>(std::move(exact_)),
          .source = std::move(source)};
}

BundleView ViewBuilder::Build(std::shared_ptr<SharedBundle> source) && {
  BundleView view = std::move(*this).BuildUnfinished(std::move(source));
  view.bundle->Finish();
  return view;
}

}  // namespace gradwire::server
