#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace lockstep {

// Reads the rows of a table as spreadsheets save it: in any encoding that read_text_file() takes, separated
// by commas, semicolons, tabs, bars or spaces, with or without quotes.
class CsvReader {
 public:
  CsvReader(fs::path path, const std::string& encoding);

  // Reads the next row that is not blank, and trims its cells. Returns false at the end.
  bool next(std::vector<std::string>& cells);

  char separator() const { return separator_; }
  std::int64_t line() const { return row_line_; }
  // Returns an error that names the file, and the line where the latest row starts.
  Error error(std::string_view what) const { return bad_input("{}:{}: {}", path_.string(), row_line_, what); }

 private:
  void read_row(std::vector<std::string>& cells);
  void read_quoted(std::string& cell);

  fs::path path_;
  std::string text_;
  char separator_;
  std::size_t at_ = 0;
  std::int64_t line_ = 1;
  std::int64_t row_line_ = 1;
};

}  // namespace lockstep
