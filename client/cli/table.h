// Formats rows of text as aligned columns or as CSV, for the commands that print lists.
#pragma once

#include <string>
#include <vector>

namespace gradwire::cli {

using Row = std::vector<std::string>;

// Aligns rows in columns. The widths are remembered between calls and never shrink, so that rows
// formatted later line up with earlier ones where they fit.
class Table {
 public:
  std::string Format(const std::vector<Row>& rows);

 private:
  std::vector<size_t> widths_;
};

// Returns `row` as one line of CSV, quoted according to RFC 4180.
std::string FormatCsv(const Row& row);

}  // namespace gradwire::cli
