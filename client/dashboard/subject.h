// A subject is what the page shows one of at a time: a model or a group, with its parts on all the
// shards.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "client/dashboard/source.h"

namespace gradwire::dashboard {

// What one server holds of a subject. It points into that server's Reading.
struct Part {
  // The server's index in --server.
  size_t server;
  const Client* client;
  // The name on that server, such as "resnet@1of4".
  std::string name;
  std::span<const std::string> members;
  const OpenRound* open_round;
  uint64_t closed_rounds;
  // Null for a group.
  const ModelStatus* model;
};

struct Subject {
  bool is_model() const { return parts.front().model != nullptr; }
  // The number of parts that the subject has, including those on servers that did not answer.
  uint32_t ShardCount() const;
  // The workers that are members on any shard.
  std::set<std::string> Members() const;
  // The open round that has waited longest on any shard, or null.
  const OpenRound* OldestOpenRound() const;

  // The parts on the servers that answered, in the order of --server. There is at least one.
  std::vector<Part> parts;
};

// The keys are such as "model/resnet" and "group/ddp".
using Subjects = std::map<std::string, Subject>;

// The result points into `readings`.
Subjects SubjectsIn(const std::vector<Reading>& readings);

// Returns the name under which the page shows a model, a group or a table of one of the servers.
std::string ShownName(std::string_view name, const std::vector<Reading>& readings, size_t server);

}  // namespace gradwire::dashboard
