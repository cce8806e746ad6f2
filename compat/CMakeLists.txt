# Keeps programs that were written against release 0.1 compiling. Only the installed package has these
# headers, first on its include path; nothing in Lockstep can include them. A header here holds old names
# and adapters; where its path is still in use, it wraps the real one through #include_next.

# Writes the header worker/<old>, which includes the ones that took its place.
function(forward old)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"worker/\\0\"\n")
  string(JOIN "" includes ${ARGN})
  file(CONFIGURE OUTPUT worker/${old} CONTENT "#pragma once\n\n${includes}")
endfunction()

forward(context.h registry.h tasks/context.h tensors.h)
forward(control/activity.h rank/activity.h)
forward(control/arrival.h rank/arrival.h)
forward(control/endpoint.h rank/endpoint.h)
forward(control/profiler.h rank/profiler.h)
forward(control/readings.h rank/readings.h)
forward(control/watchdog.h rank/watchdog.h)
forward(kernels/own_kernels.h compile/own_kernels.h)
forward(parallel/replica.h parallel/flat.h step/replica.h)
forward(parallel/sync_batch_norm.h compile/sync_batch_norm.h)
forward(registry.h trainer/trainer.h)
forward(report/metrics.h core/metrics.h)
forward(tasks/task.h checkpoint/exports.h step/task.h train/learner.h)
forward(tensors.h core/tensors.h rank/rank.h)
forward(train/doctor.h modes/modes.h)
forward(train/feeder.h context.h data/feeder.h)
forward(train/learner.h parallel/replica.h step/learner.h)
forward(train/loader_timing.h modes/modes.h)
forward(train/session.h modes/session.h)
forward(train/stepper.h step/stepper.h tasks/task.h train/feeder.h)
forward(trainer.h trainer/trainer.h)
forward(tune/brackets.h modes/tune/brackets.h)
forward(tune/trial.h modes/tune/trial.h)
forward(tune/tuner.h modes/tune/tuner.h)

install(DIRECTORY base collectives loader proto worker "${CMAKE_CURRENT_BINARY_DIR}/worker"
  DESTINATION "${header_dir}/compat")
