#pragma once

#include "shim_halves.h"

SHIM_HALF(__half, __half2, half, 10)

using half = __half;
using half2 = __half2;
