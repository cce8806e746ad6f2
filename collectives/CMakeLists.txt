lockstep_layer(collectives communicator.cpp exchange.cpp mpi/host_window.cpp mpi/mpi_communicator.cpp
  mpi/shared_region.cpp mpi/stages.cpp mpi/world.cpp)
set_source_files_properties(mpi/stages.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(lockstep_collectives PUBLIC lockstep_base PRIVATE MPI::MPI_CXX)

if(LOCKSTEP_CUDA)
  target_sources(lockstep_collectives PRIVATE nccl/nccl_communicator.cpp)
  target_link_libraries(lockstep_collectives PRIVATE nccl::nccl CUDA::cudart)
endif()
