dnl PINPOOL_JEMALLOC: sets pinpool_jemalloc, JEMALLOC_CFLAGS, JEMALLOC_LIBS and HAVE_JEMALLOC.
AC_DEFUN([PINPOOL_JEMALLOC], [
AC_ARG_WITH([jemalloc],
    [AS_HELP_STRING([--with-jemalloc], [build pinpool-jemalloc (by default, if jemalloc is found)])],
    [], [with_jemalloc=check])
AS_CASE([$with_jemalloc], [yes|no|check], [],
    [AC_MSG_ERROR([--with-jemalloc takes no value; set PKG_CONFIG_PATH to find another jemalloc])])

pinpool_jemalloc="no, disabled"
AS_IF([test "$with_jemalloc" != no],
    [PKG_CHECK_MODULES([JEMALLOC], [jemalloc >= 5.3], [pinpool_jemalloc=yes],
        [pinpool_jemalloc="no, it needs jemalloc 5.3 (apt-get install libjemalloc-dev)"])])
AS_IF([test "$with_jemalloc" = yes && test "$pinpool_jemalloc" != yes],
    [AC_MSG_ERROR([pinpool-jemalloc: $pinpool_jemalloc])])
AM_CONDITIONAL([HAVE_JEMALLOC], [test "$pinpool_jemalloc" = yes])
])
