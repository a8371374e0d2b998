#include "client/dashboard/subject.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/names.h"

namespace gradwire::dashboard {

uint32_t Subject::ShardCount() const {
  const std::string_view part = parts.front().name;
  uint32_t count = 1;
  return NamesShard(part) && absl::SimpleAtoi(part.substr(part.rfind("of") + 2), &count) ? count
                                                                                         : 1;
}

std::set<std::string> Subject::Members() const {
  std::set<std::string> members;
  for (const Part& part : parts) members.insert(part.members.begin(), part.members.end());
  return members;
}

const OpenRound* Subject::OldestOpenRound() const {
  const OpenRound* oldest = nullptr;
  for (const Part& part : parts) {
    if (part.open_round != nullptr && (oldest == nullptr || part.open_round->age > oldest->age))
      oldest = part.open_round;
  }
  return oldest;
}

std::string ShownName(std::string_view name, const std::vector<Reading>& readings, size_t server) {
  if (NamesShard(name) || server == 0) return std::string(WholeName(name));
  // Another server may hold something else of the same name.
  return absl::StrCat(name, " on ", readings[server].address);
}

Subjects SubjectsIn(const std::vector<Reading>& readings) {
  Subjects subjects;
  for (size_t server = 0; server < readings.size(); ++server) {
    const Reading& reading = readings[server];
    if (!reading.status.ok() || !reading.client) continue;
    const auto add = [&](std::string_view kind, const std::string& name, const auto& status,
                         const std::optional<OpenRound>& open, const ModelStatus* model) {
      Subject& subject = subjects[absl::StrCat(kind, "/", ShownName(name, readings, server))];
      subject.parts.push_back({server, &*reading.client, name, status.members,
                               open ? &*open : nullptr, status.closed_rounds, model});
    };
    for (const ModelStatus& model : reading.status->models)
      add("model", model.model.name, model, model.open_round, &model);
    for (const GroupStatus& group : reading.status->groups)
      add("group", group.name, group, group.oldest_open_round, nullptr);
  }
  return subjects;
}

}  // namespace gradwire::dashboard
