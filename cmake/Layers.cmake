function(lockstep_warnings target)
  set(flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# Writes units that each include `size` of the `sources`, and lists them in `result`. CMake's own unity build
# writes absolute paths, so that checkouts can't share the compiler's cache, or else puts the whole project on
# the include path.
function(lockstep_batches result name size sources)
  list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n")
  list(LENGTH sources count)
  math(EXPR last "${count} - 1")
  set(units)
  foreach(first RANGE 0 ${last} ${size})
    list(SUBLIST sources ${first} ${size} batch)
    list(JOIN batch "" text)
    list(APPEND units "${PROJECT_BINARY_DIR}/batches/${name}_${first}.cpp")
    file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/batches/${name}_${first}.cpp" CONTENT "${text}")
  endforeach()
  set(${result} ${units} PARENT_SCOPE)
endfunction()

# Makes `folder` the library lockstep_<its last name>. Its include path holds a link to that folder alone,
# so a layer can include only what it USES, and what those use.
#
# SOURCES are compiled BATCH at a time, as one unit: most of a file's time goes to the templates of its
# headers. A batch should take under 20 s, since a change to one file compiles it again. SET_UP marks a layer
# that no training step spends time in, and that is therefore optimised less.
function(lockstep_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg SET_UP BATCH "SOURCES;USES;LIBRARIES")
  cmake_path(GET folder FILENAME name)
  set(target lockstep_${name})
  set(view "${PROJECT_BINARY_DIR}/layers/${name}")
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY "${view}/${parent}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${view}/${folder}" SYMBOLIC)

  list(TRANSFORM arg_SOURCES PREPEND "${folder}/")
  lockstep_batches(units ${name} ${arg_BATCH} "${arg_SOURCES}")
  list(TRANSFORM arg_USES PREPEND lockstep_)
  add_library(${target} STATIC ${units})
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${view}>")
  target_link_libraries(${target} PUBLIC ${arg_USES} PRIVATE ${arg_LIBRARIES})
  if(arg_SET_UP)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()
  lockstep_warnings(${target})
  set_property(GLOBAL APPEND PROPERTY LOCKSTEP_LAYERS ${name})
endfunction()

# Adds SOURCES to a layer outside its batches, with OPTIONS of their own.
function(lockstep_compile_alone layer)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;OPTIONS")
  target_sources(lockstep_${layer} PRIVATE ${arg_SOURCES})
  set_source_files_properties(${arg_SOURCES} PROPERTIES COMPILE_OPTIONS "${arg_OPTIONS}")
endfunction()

# The first of LAYERS precompiles HEADERS for all of them. They must all have the same flags, so they must
# be optimised alike, and each gets those of the headers' LIBRARIES.
function(lockstep_precompile)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "LAYERS;HEADERS;LIBRARIES")
  foreach(layer IN LISTS arg_LAYERS)
    target_link_libraries(lockstep_${layer} PRIVATE ${arg_LIBRARIES})
  endforeach()
  list(POP_FRONT arg_LAYERS first)
  list(TRANSFORM arg_HEADERS REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
  target_precompile_headers(lockstep_${first} PRIVATE ${arg_HEADERS})
  foreach(layer IN LISTS arg_LAYERS)
    target_precompile_headers(lockstep_${layer} REUSE_FROM lockstep_${first})
  endforeach()
endfunction()

function(lockstep_program name)
  add_executable(${name} ${ARGN})
  lockstep_warnings(${name})
endfunction()
