lockstep_layer(proto USES base messages BATCH 9 SET_UP
  SOURCES choices.cpp command_line.cpp conflicts.cpp effects.cpp foreign.cpp help.cpp json.cpp layers.cpp
    members.cpp param_groups.cpp presets.cpp scalars.cpp schema.cpp search_space.cpp validate.cpp yaml.cpp
  LIBRARIES CLI11::CLI11 yaml-cpp::yaml-cpp)

# A separate target lets the linters get the generated headers without a build, and skip them.
set(generated "${PROJECT_BINARY_DIR}/generated")
foreach(name config control event manifest)
  set(outputs "${generated}/proto/${name}.pb.cc" "${generated}/proto/${name}.pb.h")
  add_custom_command(OUTPUT ${outputs} DEPENDS ${name}.proto
    COMMAND ${CMAKE_COMMAND} -E make_directory "${generated}"
    COMMAND protobuf::protoc --cpp_out "${generated}" -I "${PROJECT_SOURCE_DIR}" proto/${name}.proto)
  list(APPEND messages ${outputs})
endforeach()
add_custom_target(generated_sources DEPENDS ${messages})
add_library(lockstep_messages STATIC ${messages})
add_dependencies(lockstep_messages generated_sources)
target_include_directories(lockstep_messages SYSTEM PUBLIC "$<BUILD_INTERFACE:${generated}>")
target_link_libraries(lockstep_messages PUBLIC protobuf::libprotobuf)
target_compile_options(lockstep_messages PRIVATE $<$<CONFIG:Release>:-O1>)
