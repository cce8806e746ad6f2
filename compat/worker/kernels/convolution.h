#pragma once

#include_next "worker/kernels/convolution.h"

namespace lockstep {

using Afterwards = Epilogue;

}  // namespace lockstep
