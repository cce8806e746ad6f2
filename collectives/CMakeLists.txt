lockstep_layer(collectives communicator.cpp exchange.cpp mpi/mpi_communicator.cpp mpi/world.cpp)
target_link_libraries(lockstep_collectives PUBLIC lockstep_base PRIVATE MPI::MPI_CXX)

if(LOCKSTEP_CUDA)
  target_sources(lockstep_collectives PRIVATE nccl/nccl_communicator.cpp)
  target_link_libraries(lockstep_collectives PRIVATE nccl::nccl CUDA::cudart)
endif()
