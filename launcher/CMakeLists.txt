lockstep_layer(launcher USES proto BATCH 5 SET_UP
  SOURCES client.cpp daemon.cpp hostfile.cpp mpirun.cpp options.cpp placement.cpp plan.cpp process.cpp
    remote.cpp resizer.cpp slurm.cpp supervisor.cpp report/chart.cpp report/html.cpp report/report.cpp
    report/run_record.cpp
  LIBRARIES CLI11::CLI11 nlohmann_json::nlohmann_json)

lockstep_program(trainrun main.cpp)
target_link_libraries(trainrun PRIVATE lockstep_launcher)
add_dependencies(programs trainrun)
