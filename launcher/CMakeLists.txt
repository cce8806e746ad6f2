lockstep_layer(launcher USES job BATCH 5 SET_UP
  SOURCES client.cpp daemon.cpp hostfile.cpp mpirun.cpp options.cpp ownership.cpp placement.cpp plan.cpp
    process.cpp remote.cpp resizer.cpp slurm.cpp supervisor.cpp report/chart.cpp report/html.cpp
    report/report.cpp report/run_record.cpp
  LIBRARIES CLI11::CLI11 nlohmann_json::nlohmann_json)

# trainrun carries this library's bytes. It is loaded into any mpirun, so it needs nothing but libc.
add_library(loopback_preload MODULE loopback_preload.cpp)
set_target_properties(loopback_preload PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_options(loopback_preload PRIVATE -fno-sanitize=all -fno-exceptions)
target_link_options(loopback_preload PRIVATE -fno-sanitize=all -nostdlib)
lockstep_warnings(loopback_preload)
set(preload "${CMAKE_CURRENT_BINARY_DIR}/libloopback_preload.so")
lockstep_compile_alone(launcher SOURCES loopback.cpp OPTIONS "-DLOCKSTEP_LOOPBACK_LIBRARY=\"${preload}\"")
set_source_files_properties(loopback.cpp PROPERTIES OBJECT_DEPENDS "${preload}")
add_dependencies(lockstep_launcher loopback_preload)

lockstep_program(trainrun main.cpp)
target_link_libraries(trainrun PRIVATE lockstep_launcher)
add_dependencies(programs trainrun)
