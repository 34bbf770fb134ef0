# A project that tests itself in the way that FindMPI's documentation recommends.
cmake_minimum_required(VERSION 3.10)
project(ranks C)
find_package(MPI REQUIRED)
add_executable(mpi ../mpi.c)
target_link_libraries(mpi MPI::MPI_C)

enable_testing()
set(launch ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3 ${MPIEXEC_PREFLAGS})
add_test(NAME reduces COMMAND ${launch} $<TARGET_FILE:mpi> ${MPIEXEC_POSTFLAGS} allreduce)
add_test(NAME aborts COMMAND ${launch} $<TARGET_FILE:mpi> ${MPIEXEC_POSTFLAGS} abort 1 7)
