// Packs many small pieces into one tensor on the host, and back. An ATen call costs more than
// copying thousands of floats, so torch_pass.cc steps such pieces together.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <span>

#include "server/aggregator/slices.h"

namespace gradwire::server {

// Returns true if the piece is small, or is not a whole number of SIMD vectors.
bool ShouldPack(const Piece& piece);

// Returns a copy of the pieces' values, one after another, with padding at the end. `source`
// returns the address of a piece's first value.
at::Tensor Pack(std::span<Piece* const> pieces, at::ScalarType type,
                c10::function_ref<const std::byte*(const Piece&)> source);
// The inverse of Pack.
void Unpack(const at::Tensor& packed, std::span<Piece* const> pieces,
            c10::function_ref<std::byte*(const Piece&)> target);

}  // namespace gradwire::server
