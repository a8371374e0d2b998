#pragma once

#include <string>
#include <vector>

namespace gradwire::cli {

using Row = std::vector<std::string>;

// Lines up rows in columns, which only ever widen, so that later rows can follow earlier ones.
class Table {
 public:
  std::string Format(const std::vector<Row>& rows);

 private:
  std::vector<size_t> widths_;
};

// One line of RFC 4180.
std::string FormatCsv(const Row& row);

}  // namespace gradwire::cli
