#pragma once

// Marks the symbols that the shared library exports. All others are hidden.
#define GRPOJIT_API __attribute__((visibility("default")))
