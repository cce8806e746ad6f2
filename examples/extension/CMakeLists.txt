cmake_minimum_required(VERSION 3.26)
project(Waves LANGUAGES CXX)

find_package(Lockstep 0.1 REQUIRED)
add_executable(waves waves.cpp)
target_link_libraries(waves PRIVATE Lockstep::worker)
