#pragma once

#include <cstdio>
#include <cstdlib>

#define CHECK(...)                                                 \
  if (!(__VA_ARGS__)) {                                            \
    std::fprintf(stderr, "line %d: %s\n", __LINE__, #__VA_ARGS__); \
    std::exit(1);                                                  \
  }
