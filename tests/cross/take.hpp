// Reads values from standard input.
#pragma once

#include <cstdio>
#include <vector>

template <class T>
std::vector<T> take(size_t count) {
  std::vector<T> values(count);
  values.resize(std::fread(values.data(), sizeof(T), count, stdin));
  return values;
}
