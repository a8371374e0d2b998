#include "server/rpc/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/text_file.h"
#include "common/wire/transport.h"
#include "google/protobuf/unknown_field_set.h"
#include "gradwire/error.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

namespace hooks = grpc::experimental;

// Rejects a reflection call by replacing every response with the protocol's `error_response`.
class ReflectionRefusal final : public hooks::Interceptor {
 public:
  explicit ReflectionRefusal(const absl::Status& why)
      : why_(grpc::StatusCode::UNAUTHENTICATED, std::string(why.message())) {}

  void Intercept(hooks::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(hooks::InterceptionHookPoints::PRE_SEND_MESSAGE)) {
      google::protobuf::UnknownFieldSet error;
      error.AddVarint(/*error_code*/ 1, why_.error_code());
      // Pass a string_view, because Clang and GCC mangle the std::string overload differently.
      error.AddLengthDelimited(/*error_message*/ 2, std::string_view(why_.error_message()));
      google::protobuf::UnknownFieldSet response;
      response.AddLengthDelimited(/*error_response*/ 7, std::string_view(Serialized(error)));
      const grpc::Slice bytes(Serialized(response));
      *batch->GetSerializedSendMessage() = grpc::ByteBuffer(&bytes, 1);
    }
    if (batch->QueryInterceptionHookPoint(hooks::InterceptionHookPoints::PRE_SEND_STATUS)) {
      batch->ModifySendStatus(why_);
    }
    batch->Proceed();
  }

 private:
  static std::string Serialized(const google::protobuf::UnknownFieldSet& fields) {
    std::string bytes;
    return fields.SerializeToString(&bytes) ? bytes : "";
  }

  const grpc::Status why_;
};

// Returns whether "read-only" appears anywhere on the line, ignoring case and punctuation.
bool SaysReadOnly(std::string_view line) {
  std::string letters = absl::AsciiStrToLower(line);
  std::erase_if(letters, [](char c) { return !absl::ascii_isalnum(c); });
  return absl::StrContains(letters, "readonly");
}

class ReflectionGuard final : public hooks::ServerInterceptorFactoryInterface {
 public:
  explicit ReflectionGuard(const Tokens& tokens) : tokens_(tokens) {}

  hooks::Interceptor* CreateServerInterceptor(hooks::ServerRpcInfo* call) override {
    if (call->method() == nullptr || !absl::StartsWith(call->method(), "/grpc.reflection."))
      return nullptr;
    const absl::Status status = tokens_.AuthorityOf(*call->server_context())({});
    return status.ok() ? nullptr : new ReflectionRefusal(status);
  }

 private:
  const Tokens& tokens_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Load(const std::filesystem::path& file) {
  wire::DisableOpenSslCleanup();
  std::unique_ptr<Tokens> tokens(new Tokens(file));
  GW_RETURN_IF_ERROR(tokens->Adopt(ReadTextFile(file, "--token-file")));
  return tokens;
}

bool Tokens::Reload() {
  const absl::StatusOr<std::string> text = ReadTextFile(file_, "--token-file");
  // Running out of file descriptors or memory does not mean that the file has changed.
  if (absl::IsResourceExhausted(text.status())) return false;
  const Digest digest = DigestOfFile(text);
  if (std::exchange(seen_, digest) != digest || digest == adopted_) return false;
  if (const absl::Status fault = Adopt(text); !fault.ok()) spdlog::error("{}", fault.message());
  return true;
}

Authority Tokens::AuthorityOf(const grpc::ServerContextBase& context) const {
  const auto header = context.client_metadata().find("authorization");
  const std::optional<Digest> digest =
      header == context.client_metadata().end()
          ? std::nullopt
          : DigestInHeader({header->second.data(), header->second.size()});
  return [this, digest](const Claim& claim) {
    if (digest) return Check(*digest, claim);
    return Error(Reason::kBadToken,
                 "this server needs a token: set GRADWIRE_TOKEN, pass it to connect, or send "
                 "\"authorization: Bearer TOKEN\"");
  };
}

std::string Tokens::WorkerOf(std::string_view header) const {
  const std::optional<Digest> digest = DigestInHeader(header);
  absl::ReaderMutexLock lock(mutex_);
  for (const Token& token : tokens_) {
    if (token.digest == digest && !token.scope.first_worker().empty())
      return token.scope.first_worker();
  }
  return "";
}

std::optional<Tokens::Digest> Tokens::DigestInHeader(std::string_view header) {
  constexpr std::string_view kScheme = "bearer ";
  if (!absl::StartsWithIgnoreCase(header, kScheme)) return std::nullopt;
  return DigestOf(absl::StripAsciiWhitespace(header.substr(kScheme.size())));
}

absl::Status Tokens::Check(const Digest& digest, const Claim& claim) const {
  // All digests have the same length and all are compared, so timing reveals nothing about a token.
  bool known = false;
  absl::Status refusal;
  absl::ReaderMutexLock lock(mutex_);
  for (const Token& token : tokens_) {
    if (CRYPTO_memcmp(token.digest.data(), digest.data(), digest.size()) != 0) continue;
    known = true;
    refusal.Update(token.scope.Check(claim));
  }
  if (known) return refusal;
  return Error(Reason::kBadToken,
               "the token is not in the server's --token-file: ask for one that is");
}

std::unique_ptr<hooks::ServerInterceptorFactoryInterface> Tokens::NewReflectionGuard() const {
  return std::make_unique<ReflectionGuard>(*this);
}

Tokens::Digest Tokens::DigestOf(std::string_view text) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

Tokens::Digest Tokens::DigestOfFile(const absl::StatusOr<std::string>& text) {
  return DigestOf(text.ok() ? *text : text.status().message());
}

absl::Status Tokens::Adopt(const absl::StatusOr<std::string>& text) {
  const std::string lines = text.value_or("");
  absl::Status fault = text.status();
  std::vector<Token> tokens;
  std::vector<Digest> on_faulty_lines;
  size_t number = 0;
  for (const std::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    words.erase(std::ranges::find_if(words, [](const std::string& word) { return word[0] == '#'; }),
                words.end());
    if (words.empty()) continue;
    std::optional<Scope> scope = Scope::Parse(std::span(words).subspan(1));
    if (!scope || Scope::IsKeyword(words[0]) ||
        !std::ranges::all_of(words[0], absl::ascii_isgraph)) {
      fault.Update(absl::InvalidArgumentError(absl::StrCat(
          "line ", number, " of --token-file ", Quoted(file_.string()),
          " must be a token of printable ASCII; then read-only, read-write, contribute or nothing; "
          "then any of worker=, models=, groups= and tables=, each with names that commas "
          "separate. contribute needs worker=")));
      for (const std::string& word : words) on_faulty_lines.push_back(DigestOf(word));
      continue;
    }
    // A token is read-only if its own word or its comment says so in any spelling, so that a slip
    // never grants more. The names in its limits are not searched, because they may be anything.
    const size_t comment = line.find('#');
    if (SaysReadOnly(words.size() == 1 ? line : words[0]) ||
        (comment != std::string_view::npos && SaysReadOnly(line.substr(comment)))) {
      scope->MakeReadOnly();
    }
    tokens.push_back({DigestOf(words[0]), *std::move(scope)});
  }
  // If every line is invalid, as with typos or the wrong encoding, keep the previous tokens so that
  // a running job survives. An empty or missing file does revoke every token.
  const bool is_garbled = tokens.empty() && absl::IsInvalidArgument(fault);
  if (tokens.empty()) {
    fault.Update(absl::InvalidArgumentError(
        absl::StrCat("--token-file ", Quoted(file_.string()),
                     " has no token: add a line, such as what `openssl rand -hex 32` prints")));
  }
  adopted_ = DigestOfFile(text);
  absl::MutexLock lock(mutex_);
  if (!is_garbled) tokens_ = std::move(tokens);
  // Revoke any token that appears on an invalid line, which may have been meant to restrict it.
  std::erase_if(tokens_, [&](const Token& token) {
    return std::ranges::count(on_faulty_lines, token.digest) > 0;
  });
  spdlog::info("{} tokens are in force", tokens_.size());
  return fault;
}

}  // namespace gradwire::server
