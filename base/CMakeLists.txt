lockstep_layer(base alarm.cpp checksum.cpp files.cpp log.cpp names.cpp pulse.cpp random.cpp text.cpp)
target_link_libraries(lockstep_base PUBLIC fmt::fmt Threads::Threads PRIVATE spdlog::spdlog xxhash::xxhash)
set_source_files_properties(text.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
