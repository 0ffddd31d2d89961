dnl PINPOOL_NUMA: looks for libnuma, and sets pinpool_numa and NUMA_LIBS.
AC_DEFUN([PINPOOL_NUMA], [
AC_ARG_WITH([libnuma],
    [AS_HELP_STRING([--with-libnuma], [place memory with libnuma (by default, if it is found)])],
    [], [with_libnuma=check])
AS_CASE([$with_libnuma], [yes|no|check], [],
    [AC_MSG_ERROR([--with-libnuma takes no value; set CPPFLAGS and LDFLAGS to find another])])

pinpool_numa="no, disabled"
AS_IF([test "$with_libnuma" != no],
    [pinpool_numa="no, so only source=vmm can place memory (apt-get install libnuma-dev)"
     AC_CHECK_HEADER([numaif.h], [AC_CHECK_LIB([numa], [mbind], [pinpool_numa=yes])])])
AS_IF([test "$with_libnuma" = yes && test "$pinpool_numa" != yes],
    [AC_MSG_ERROR([libnuma: $pinpool_numa])])
AS_IF([test "$pinpool_numa" = yes],
    [NUMA_LIBS=-lnuma PINPOOL_CPPFLAGS="$PINPOOL_CPPFLAGS -DPINPOOL_LIBNUMA"])
AC_SUBST([NUMA_LIBS])
])
