#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace lockstep {

enum class ExitCode : std::uint8_t {
  kDone = 0,
  kFailed = 1,    // There was a bug or a failed write.
  kBadInput = 2,  // The flags, the configuration or the data are wrong.
  kDiverged = 3,
  kTargetMissed = 21,
  kRankLost = 69,
  kStopped = 75,  // The job stopped after a checkpoint, and the same command resumes it.
};

// An Error is a failure with a one-line message for the user. Any other exception is a bug.
class Error : public std::runtime_error {
 public:
  Error(ExitCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

template <typename... Args>
Error bad_input(fmt::format_string<Args...> format, Args&&... args) {
  return {ExitCode::kBadInput, fmt::format(format, std::forward<Args>(args)...)};
}

template <typename... Args>
Error failure(fmt::format_string<Args...> format, Args&&... args) {
  return {ExitCode::kFailed, fmt::format(format, std::forward<Args>(args)...)};
}

inline ExitCode exit_code_of(const std::exception& exception) {
  const auto* error = dynamic_cast<const Error*>(&exception);
  return error != nullptr ? error->code() : ExitCode::kFailed;
}

// Returns the first line of the message, since LibTorch's messages go on with a stack trace.
inline std::string first_line(const std::exception& exception) {
  const std::string_view text = exception.what();
  return std::string(text.substr(0, text.find('\n')));
}

// A TracedError comes from the user's own code. Its first line names the cause, and a traceback follows.
class TracedError : public Error {
 public:
  using Error::Error;
};

inline std::string report_of(const std::exception& exception) {
  return dynamic_cast<const TracedError*>(&exception) != nullptr ? exception.what() : first_line(exception);
}

inline std::string describe_errno(int number = errno) { return std::generic_category().message(number); }

}  // namespace lockstep
