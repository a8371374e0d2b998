// The part of a poll's answer that does not depend on what the page has chosen.
#pragma once

#include <vector>

#include "client/dashboard/json.h"
#include "client/dashboard/subject.h"

namespace gradwire::dashboard {

// Returns an object that lists the servers, the tables, and a few figures of each subject.
Json Overview(const std::vector<Reading>& readings, const Subjects& subjects);

}  // namespace gradwire::dashboard
