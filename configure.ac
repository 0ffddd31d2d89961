AC_PREREQ([2.69])
dnl The version is stated once, in the header.
AC_INIT([pinpool], m4_esyscmd_s(
    [sed -n 's/^.define PINPOOL_VERSION_[A-Z]* //p' include/pinpool.h | paste -s -d . -]))
AC_CONFIG_SRCDIR([include/pinpool.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([build-aux/m4 m4])
AC_REQUIRE_AUX_FILE([tap-driver.sh])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])
dnl Keeps make from writing over the checkout's own configure.
AM_MAINTAINER_MODE

dnl libtool's current:revision:age. It follows the interface, not the package's version.
AC_SUBST([LIBRARY_VERSION], [2:0:2])

AC_CANONICAL_HOST
AS_CASE([$host_os], [linux*], [], [AC_MSG_ERROR([pinpool runs on Linux only])])
AS_CASE([$prefix$exec_prefix$libdir], [*' '*],
    [AC_MSG_ERROR([libtool cannot link for a folder with a space in its path: use another --prefix])])
AC_PROG_CC
AC_PROG_AWK
AM_PROG_AR
LT_INIT
AM_CONDITIONAL([BUILDS_SHARED], [test "$enable_shared" = yes])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR
AC_SEARCH_LIBS([dlsym], [dl])

PINPOOL_COMPILER_FLAGS
PINPOOL_CUDA
PINPOOL_JANSSON
PINPOOL_JEMALLOC
PINPOOL_NUMA
PINPOOL_FIND_VALGRIND
PINPOOL_TESTS

AC_CONFIG_FILES([Makefile])
AC_OUTPUT

AC_MSG_NOTICE([pinpool $PACKAGE_VERSION
  prefix:            $prefix
  CUDA:              $CUDA_VERSION, in $CUDA_LIBDIR
  pinpool-jemalloc:  $pinpool_jemalloc
  pinpool plot:      $pinpool_jansson
  libnuma:           $pinpool_numa
  tells Valgrind:    $pinpool_valgrind
  tests:             $pinpool_tests])
