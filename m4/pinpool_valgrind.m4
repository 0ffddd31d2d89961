dnl PINPOOL_FIND_VALGRIND: looks for the header that the debug mode uses, and sets pinpool_valgrind.
AC_DEFUN([PINPOOL_FIND_VALGRIND], [
AC_CHECK_HEADER([valgrind/memcheck.h],
    [pinpool_valgrind=yes PINPOOL_CPPFLAGS="$PINPOOL_CPPFLAGS -DPINPOOL_VALGRIND"],
    [pinpool_valgrind="no, that needs its headers (apt-get install valgrind)"])
])
