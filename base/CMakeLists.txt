lockstep_layer(base alarm.cpp array.cpp checksum.cpp files.cpp http.cpp input_file.cpp json_limits.cpp
  log.cpp names.cpp
  network.cpp pulse.cpp random.cpp safetensors.cpp text.cpp unicode.cpp)
target_include_directories(lockstep_base SYSTEM PRIVATE "${httplib_INCLUDE_DIR}")
target_link_libraries(lockstep_base PUBLIC fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog utf8proc::utf8proc xxhash::xxhash)
set_source_files_properties(text.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
