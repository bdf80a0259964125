#pragma once

#define CUDART_INF __builtin_inf()
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN __builtin_nan("")
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_MAX_NORMAL_F __FLT_MAX__
#define CUDART_PI shim::kPi
#define CUDART_PI_F float(shim::kPi)
#define CUDART_SQRT_TWO shim::kRootTwo
#define CUDART_SQRT_TWO_F float(shim::kRootTwo)
