// What a user's kernel can ask of checks.cc.
#pragma once

#include "runtime.h"

extern "C" {
void shim_check(const volatile void* data, size_t bytes, bool is_write);
void* shim_dynamic_shared();
// The memory that stands in for the variable `declared`. Each block finds its own contents there.
void* shim_static_shared(const volatile void* declared, size_t bytes, size_t itemsize,
                         const char* name);
long long shim_clock();
}
