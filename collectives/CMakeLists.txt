lockstep_layer(collectives USES base BATCH 8
  SOURCES communicator.cpp exchange.cpp host_copy.cpp peer_memory.cpp mpi/host_window.cpp
    mpi/mpi_communicator.cpp mpi/shared_region.cpp mpi/world.cpp
  LIBRARIES MPI::MPI_CXX)
# A cluster's own MPI comes before any that lies beside the other libraries.
target_include_directories(lockstep_collectives SYSTEM BEFORE PRIVATE ${MPI_CXX_INCLUDE_DIRS})
lockstep_compile_alone(collectives SOURCES mpi/stages.cpp OPTIONS -O3)

if(LOCKSTEP_CUDA)
  target_sources(lockstep_collectives PRIVATE nccl/nccl_communicator.cpp)
  target_link_libraries(lockstep_collectives PRIVATE nccl::nccl CUDA::cudart)
endif()
