function(lockstep_warnings target)
  set(flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# Makes the current folder the library lockstep_<name>. Its include path holds a link to this folder
# alone, so a layer can include only the layers that it links.
function(lockstep_layer name)
  set(view "${PROJECT_BINARY_DIR}/layers/${name}")
  file(MAKE_DIRECTORY "${view}")
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}" "${view}/${name}" SYMBOLIC)
  add_library(lockstep_${name} STATIC ${ARGN})
  target_include_directories(lockstep_${name} PUBLIC "$<BUILD_INTERFACE:${view}>")
  lockstep_warnings(lockstep_${name})
endfunction()

function(lockstep_program name)
  add_executable(${name} ${ARGN})
  lockstep_warnings(${name})
endfunction()
