// The part of a poll's answer that is about the chosen subject: its state, and the rounds and
// events that the page does not have yet.
#pragma once

#include "client/dashboard/http_server.h"
#include "client/dashboard/json.h"
#include "client/dashboard/subject.h"

namespace gradwire::dashboard {

// Asks the subject's servers for what is new. The result's "next" holds the parameters with which
// the next `query` says what the page has. Without them, everything that the servers keep is new.
Json Detail(const Subject& subject, const Query& query);

}  // namespace gradwire::dashboard
