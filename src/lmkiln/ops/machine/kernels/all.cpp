// The CPU's kernels. building.py compiles this file on first use, and native.py calls it by ctypes.
// A kernel takes one struct. All its fields are 8 bytes wide, and Python lists them in order.

#include "vectors.h"
#include "threads.h"
#include "tiles.h"

#include "attention.h"
#include "cache.h"
#include "matmul.h"
#include "matvec.h"
#include "updates.h"
#include "norms.h"
#include "pointwise.h"
