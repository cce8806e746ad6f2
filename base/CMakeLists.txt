lockstep_layer(base BATCH 20
  SOURCES alarm.cpp array.cpp checksum.cpp child.cpp files.cpp heartbeat.cpp input_file.cpp json.cpp
    json_limits.cpp log.cpp names.cpp network.cpp random.cpp safetensors.cpp slurm.cpp text.cpp unicode.cpp
  LIBRARIES absl::strings Iconv::Iconv nlohmann_json::nlohmann_json spdlog::spdlog
    utf8proc::utf8proc xxhash::xxhash)
target_include_directories(lockstep_base SYSTEM PRIVATE "${httplib_INCLUDE_DIR}")
target_link_libraries(lockstep_base PUBLIC fmt::fmt Threads::Threads)
target_compile_definitions(lockstep_base PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
# It serves a few small requests, and optimising the library's header would triple its build time.
lockstep_compile_alone(base SOURCES http.cpp OPTIONS -O0)
