#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>
#include <utility>

// The log goes to the console and a file. Information goes to standard output, the rest to standard error.
namespace lockstep::log {

enum class Level : std::uint8_t { kProgress, kInfo, kWarning, kError };

void write(Level level, std::string_view line);

// Drops lines below `level`. Every rank but the first keeps only warnings and errors.
void set_threshold(Level level);

// Keeps the lines of kProgress off the console. The log file still gets them.
void hide_progress();

// Has `observer` called with each error, after that has been written.
void observe_errors(std::function<void(std::string_view)> observer);

// Appends this process's lines to `file` as well, those already written included.
void copy_to(const std::filesystem::path& file);

// Keeps `text` under the log lines of a terminal, until it is replaced. Empty text removes it.
void show_status_line(std::string_view text);

template <typename... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kError, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace lockstep::log
