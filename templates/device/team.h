// A team is the threads that run one block of a kernel: a thread block on a GPU, and one thread
// on the CPU. Code written against it compiles for both.
#pragma once

#ifdef __CUDA_ARCH__
#include "templates/device/cuda/team.h"
#else
#include "templates/device/host/team.h"
#endif
