// Each target defines `sum_row` and `write_gradient`, which a whole team calls on one row.
#pragma once

#ifdef __CUDA_ARCH__
#include "templates/head/rows/streaming_rows.h"
#else
#include "templates/head/rows/host_rows.h"
#endif
