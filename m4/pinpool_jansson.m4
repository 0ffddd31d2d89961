dnl PINPOOL_JANSSON: sets pinpool_jansson, JANSSON_CFLAGS, JANSSON_LIBS and HAVE_JANSSON.
AC_DEFUN([PINPOOL_JANSSON], [
AC_ARG_WITH([jansson],
    [AS_HELP_STRING([--with-jansson], [build "pinpool plot" (by default, if Jansson is found)])],
    [], [with_jansson=check])
AS_CASE([$with_jansson], [yes|no|check], [],
    [AC_MSG_ERROR([--with-jansson takes no value; set PKG_CONFIG_PATH to find another Jansson])])

pinpool_jansson="no, disabled"
AS_IF([test "$with_jansson" != no],
    [PKG_CHECK_MODULES([JANSSON], [jansson >= 2.7], [pinpool_jansson=yes],
        [pinpool_jansson="no, it needs Jansson 2.7 (apt-get install libjansson-dev)"])])
AS_IF([test "$with_jansson" = yes && test "$pinpool_jansson" != yes],
    [AC_MSG_ERROR([pinpool plot: $pinpool_jansson])])
AM_CONDITIONAL([HAVE_JANSSON], [test "$pinpool_jansson" = yes])
])
