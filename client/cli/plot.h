#pragma once

#include <span>
#include <string>

namespace gradwire::cli {

struct Point {
  double x;
  double y;
};

// A line chart in Braille dots, 80 characters wide. There is at least one point, all are finite,
// and x rises. Where points outnumber the dots, each dot is their mean.
std::string Plot(std::span<const Point> points);

}  // namespace gradwire::cli
