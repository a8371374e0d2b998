#include "common/wire/errors.h"

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/unknown_field_set.h"
#include "gradwire/error.h"
#include "gradwire/v1/tensor.pb.h"

namespace gradwire::wire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// gRPC percent-encodes an error message, which can triple its size, and the result must fit in
// 8 KiB of metadata.
constexpr size_t kMaxErrorBytes = 2000;

absl::Status Unknown(std::string_view what) {
  return Error(Reason::kUnknownField, "this server, release " GRADWIRE_RELEASE ", does not know ",
               what, ": upgrade the server, or leave it out");
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status, grpc::CallbackServerContext& context) {
  if (const std::optional<Reason> reason = ReasonOf(status)) {
    context.AddTrailingMetadata(std::string(kReasonTrailer), std::string(NameOf(*reason)));
  }
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(Truncated(status.message(), kMaxErrorBytes))};
}

absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return absl::OkStatus();
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto found = trailers.find({kReasonTrailer.data(), kReasonTrailer.size()});
  if (found != trailers.end()) {
    if (const auto reason = ParseReason({found->second.data(), found->second.size()})) {
      return MakeError(*reason, status.error_message());
    }
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

absl::Status ModelReplaced(std::string_view model) {
  return Error(Reason::kModelReplaced, "model ", Quoted(model),
               " is not the one that this worker was training: the server restarted or the model "
               "was deleted. Push this worker's weights, or pull the new ones, and start again");
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the protos nest, and none holds itself.
absl::Status RefuseUnknownFields(const Message& message) {
  // A message may hold thousands of specs, and reflection costs more than parsing them. AddSpecs
  // checks the enums in `sparse`.
  const auto* spec = google::protobuf::DynamicCastMessage<v1::TensorSpec>(&message);
  if (spec != nullptr && spec->unknown_fields().empty() && !spec->has_part() &&
      spec->sparse().unknown_fields().empty() && v1::DataType_IsValid(spec->dtype()) &&
      v1::Encoding_IsValid(spec->encoding())) {
    return absl::OkStatus();
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return Unknown(absl::StrCat("field ", unknown.field(0).number(), " of ", type.full_name()));
  }
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    if (field->is_map()) continue;
    const int count = !field->is_repeated() ? 1 : reflection.FieldSize(message, field);
    for (int item = 0; field->enum_type() != nullptr && item < count; ++item) {
      const int value = field->is_repeated() ? reflection.GetRepeatedEnumValue(message, field, item)
                                             : reflection.GetEnumValue(message, field);
      if (field->enum_type()->FindValueByNumber(value) == nullptr) {
        return Unknown(absl::StrCat("the value ", value, " of ", field->full_name()));
      }
    }
    for (int item = 0; field->message_type() != nullptr && item < count; ++item) {
      if (field->is_repeated()) {
        GW_RETURN_IF_ERROR(
            RefuseUnknownFields(reflection.GetRepeatedMessage(message, field, item)));
      } else if (reflection.HasField(message, field)) {
        GW_RETURN_IF_ERROR(RefuseUnknownFields(reflection.GetMessage(message, field)));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire::wire
