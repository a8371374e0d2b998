#include "server/reduce/training/limited_workers.h"

#include <utility>

#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {

absl::Status LimitContribution(Contribution& contribution) {
  for (const Layout::Entry& entry : *contribution.sent.layout) {
    if (!IsWrite(entry.spec, *contribution.result_layout)) continue;
    return Error(Reason::kOutOfScope,
                 "the token is limited to contributing, and this step sets weights, as ",
                 Quoted(entry.spec.name),
                 ": leave the weights as the server sent them, or use a read-write token");
  }
  contribution.unheeded_groups = std::exchange(contribution.groups, {});
  return absl::OkStatus();
}

}  // namespace gradwire::server
