#include "worker/trainer/trainer.h"

int main(int argc, char** argv) {
  return lockstep::run_trainer({argv + 1, argv + argc}, lockstep::built_ins());
}
