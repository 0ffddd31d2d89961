# A C project. REQUEST holds further arguments for find_package, and PROGRAM a source to build.
cmake_minimum_required(VERSION 3.13)
project(user C)

find_package(pinpool ${REQUEST} REQUIRED)
find_package(pinpool REQUIRED) # as a subproject would, again

if(PROGRAM)
  add_executable(program ${PROGRAM})
  target_link_libraries(program PRIVATE ${LIBRARY})
  install(TARGETS program DESTINATION bin)
endif()
