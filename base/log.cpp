#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdio>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace lockstep::log {
namespace {

constexpr std::size_t kEarlyLinesKept = 64;

class Output {
 public:
  Output() {
    out_.set_pattern("%H:%M:%S %v");
    err_.set_pattern("%l: %v");
  }

  void write(Level level, std::string_view text) {
    const std::scoped_lock lock(mutex_);
    if (level < threshold_) return;
    const Line line{spdlog::log_clock::now(), to_spdlog(level), std::string(text)};
    if (!status_.empty()) draw("");
    if (level > Level::kProgress || shows_progress_) emit(level <= Level::kInfo ? out_ : err_, line);
    if (!status_.empty() && level <= Level::kInfo) draw(status_);
    if (level == Level::kError && on_error_) on_error_(text);
    if (file_) {
      emit(*file_, line);
    } else if (early_.size() < kEarlyLinesKept) {
      early_.push_back(line);
    }
  }

  void set_threshold(Level level) {
    const std::scoped_lock lock(mutex_);
    threshold_ = level;
  }

  void hide_progress() {
    const std::scoped_lock lock(mutex_);
    shows_progress_ = false;
  }

  void observe_errors(std::function<void(std::string_view)> observer) {
    const std::scoped_lock lock(mutex_);
    on_error_ = std::move(observer);
  }

  void copy_to(const std::filesystem::path& path) {
    const std::scoped_lock lock(mutex_);
    try {
      file_.emplace("file", std::make_shared<spdlog::sinks::basic_file_sink_st>(path.string()));
    } catch (const spdlog::spdlog_ex& error) {
      throw failure("{}", error.what());
    }
    file_->set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
    // A full disk is reported by the next checkpoint or metrics write, which must not be drowned out.
    file_->set_error_handler([](const std::string&) {});
    for (const Line& line : std::exchange(early_, {})) emit(*file_, line);
  }

  void show_status_line(std::string_view text) {
    const std::scoped_lock lock(mutex_);
    if (status_ != text) draw(text);
    status_ = text;
  }

 private:
  struct Line {
    spdlog::log_clock::time_point time;
    spdlog::level::level_enum level;
    std::string text;
  };

  static spdlog::level::level_enum to_spdlog(Level level) {
    if (level <= Level::kInfo) return spdlog::level::info;
    return level == Level::kWarning ? spdlog::level::warn : spdlog::level::err;
  }

  static void emit(spdlog::logger& logger, const Line& line) {
    logger.log(line.time, {}, line.level, line.text);
    logger.flush();
  }

  static void draw(std::string_view text) {
    fmt::print("\r\033[K{}", text);
    std::fflush(stdout);
  }

  std::mutex mutex_;
  Level threshold_ = Level::kProgress;
  bool shows_progress_ = true;
  std::function<void(std::string_view)> on_error_;
  spdlog::logger out_{"out", std::make_shared<spdlog::sinks::stdout_sink_st>()};
  spdlog::logger err_{"err", std::make_shared<spdlog::sinks::stderr_sink_st>()};
  std::optional<spdlog::logger> file_;
  std::vector<Line> early_;
  std::string status_;
};

Output& output() {
  static Output instance;
  return instance;
}

}  // namespace

void write(Level level, std::string_view line) { output().write(level, line); }
void set_threshold(Level level) { output().set_threshold(level); }
void hide_progress() { output().hide_progress(); }
void observe_errors(std::function<void(std::string_view)> observer) {
  output().observe_errors(std::move(observer));
}
void copy_to(const std::filesystem::path& file) { output().copy_to(file); }
void show_status_line(std::string_view text) { output().show_status_line(text); }

}  // namespace lockstep::log
