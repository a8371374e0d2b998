// Early returns for absl::Status and absl::StatusOr. The GW_CO_ forms are for coroutines.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define GW_JOIN_TOKENS(a, b) a##b
#define GW_UNIQUE_NAME(line) GW_JOIN_TOKENS(gw_result_, line)

#define GW_CHECK_STATUS(leave, ...)         \
  do {                                      \
    absl::Status gw_status = (__VA_ARGS__); \
    if (!gw_status.ok()) leave gw_status;   \
  } while (false)

#define GW_UNWRAP(leave, result, target, ...)         \
  auto result = (__VA_ARGS__);                        \
  if (!result.ok()) leave std::move(result).status(); \
  target = *std::move(result)

#define GW_RETURN_IF_ERROR(...) GW_CHECK_STATUS(return, __VA_ARGS__)
#define GW_CO_RETURN_IF_ERROR(...) GW_CHECK_STATUS(co_return, __VA_ARGS__)
#define GW_ASSIGN_OR_RETURN(target, ...) \
  GW_UNWRAP(return, GW_UNIQUE_NAME(__LINE__), target, __VA_ARGS__)
#define GW_CO_ASSIGN_OR_RETURN(target, ...) \
  GW_UNWRAP(co_return, GW_UNIQUE_NAME(__LINE__), target, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)
