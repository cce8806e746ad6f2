# The component "programs", and the worker as a library: find_package(Lockstep), then link Lockstep::worker.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep")
set(header_dir "${CMAKE_INSTALL_INCLUDEDIR}/lockstep")

get_property(layers GLOBAL PROPERTY LOCKSTEP_LAYERS)
list(REMOVE_ITEM layers launcher python)
foreach(layer IN LISTS layers ITEMS messages)
  set_target_properties(lockstep_${layer} PROPERTIES EXPORT_NAME ${layer})
  target_compile_features(lockstep_${layer} PUBLIC cxx_std_20)
  install(TARGETS lockstep_${layer} EXPORT Lockstep INCLUDES DESTINATION "${header_dir}")
endforeach()
set_target_properties(lockstep_worker PROPERTIES EXPORT_NAME worker)
install(TARGETS lockstep_worker EXPORT Lockstep)
install(DIRECTORY base collectives job loader proto worker "${PROJECT_BINARY_DIR}/generated/proto"
  DESTINATION "${header_dir}" FILES_MATCHING PATTERN "*.h")
install(EXPORT Lockstep NAMESPACE Lockstep:: FILE LockstepTargets.cmake DESTINATION "${package_dir}")

configure_file(cmake/LockstepConfig.cmake.in LockstepConfig.cmake @ONLY)
write_basic_package_version_file(LockstepConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/LockstepConfig.cmake" "${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake"
  cmake/Dependencies.cmake cmake/FindLibTorch.cmake DESTINATION "${package_dir}")

set_target_properties(trainer trainrun PROPERTIES
  INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS trainer trainrun COMPONENT programs)
if(LOCKSTEP_PYTHON)
  set_target_properties(engine PROPERTIES INSTALL_RPATH "$ORIGIN/.." INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS engine COMPONENT programs LIBRARY DESTINATION lib/lockstep)
endif()
foreach(program trainer trainrun)
  install(FILES deploy/completion.bash RENAME ${program} COMPONENT programs
    DESTINATION "${CMAKE_INSTALL_DATADIR}/bash-completion/completions")
endforeach()
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/lockstep" COMPONENT programs)
