#include <cstdio>
#include <cstdlib>

#include "worker/trainer/trainer.h"

int main(int argc, char** argv) {
  // LibTorch's static destructors take a tenth of a second to unregister its operators, and this handler ends
  // the process before them. Handlers that are added later, such as a GPU profiler's, still run first.
  ::on_exit(
      [](int code, void* /*unused*/) {
        std::fflush(nullptr);
        std::_Exit(code);
      },
      nullptr);
  return lockstep::run_trainer({argv + 1, argv + argc}, lockstep::built_ins());
}
