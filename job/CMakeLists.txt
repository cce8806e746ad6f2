lockstep_layer(job USES proto BATCH 8 SET_UP
  SOURCES events.cpp guard.cpp handle.cpp manifest.cpp migrations.cpp run_folder.cpp)
