// The arithmetic that the page's summaries share.

// Returns the lower of the two middle values, or undefined if there are no values.
export const median = (values) => Float64Array.from(values).sort()[(values.length - 1) >> 1];

// Dividing first keeps the sum of huge values finite.
export const mean = (values) => values.reduce((sum, value) => sum + value / values.length, 0);

// Returns the index of the first value that is at least `value`, in an ascending array.
export function lowerBound(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Returns 1 if `later` is above `earlier` by more than their noise explains, -1 if it is below, and
// otherwise 0. The test is three standard errors of the difference between their means.
export function direction(earlier, later) {
  const varianceOfMean = (values) => {
    const center = mean(values);
    return mean(values.map((value) => (value - center) ** 2)) / values.length;
  };
  const change = mean(later) - mean(earlier);
  const noise = 3 * Math.sqrt(varianceOfMean(earlier) + varianceOfMean(later));
  // The second term is for the rounding of a constant's mean.
  return Math.abs(change) > noise + 1e-9 * Math.abs(mean(later)) ? Math.sign(change) : 0;
}

export const powerOfTwoAbove = (value) => 2 ** Math.ceil(Math.log2(Math.max(value, 1)));
