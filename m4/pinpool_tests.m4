dnl PINPOOL_TESTS: looks for Check, and sets pinpool_tests and the conditional HAVE_CHECK.
AC_DEFUN([PINPOOL_TESTS], [
AC_ARG_ENABLE([tests],
    [AS_HELP_STRING([--enable-tests=yes|no|require],
        [build the tests if Check is found (yes), or fail without it (require)])],
    [], [enable_tests=yes])
AS_CASE([$enable_tests], [yes|no|require], [],
    [AC_MSG_ERROR([--enable-tests accepts yes, no or require])])

pinpool_tests="no, disabled"
AS_IF([test "$enable_tests" != no],
    [PKG_CHECK_MODULES([CHECK], [check >= 0.15], [pinpool_tests=yes],
        [pinpool_tests="no, they need Check 0.15 or later (apt-get install check)"])])
AS_IF([test "$enable_tests" = require && test "$pinpool_tests" != yes],
    [AC_MSG_ERROR([tests: $pinpool_tests])])
AM_CONDITIONAL([HAVE_CHECK], [test "$pinpool_tests" = yes])
])
