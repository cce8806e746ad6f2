lockstep_layer(collectives USES base BATCH 8
  SOURCES communicator.cpp exchange.cpp host_copy.cpp mpi/host_window.cpp mpi/mpi_communicator.cpp
    mpi/shared_region.cpp mpi/world.cpp
  LIBRARIES MPI::MPI_CXX)
lockstep_compile_alone(collectives SOURCES mpi/stages.cpp OPTIONS -O3)

if(LOCKSTEP_CUDA)
  target_sources(lockstep_collectives PRIVATE nccl/nccl_communicator.cpp)
  target_link_libraries(lockstep_collectives PRIVATE nccl::nccl CUDA::cudart)
endif()
