dnl PINPOOL_COMPILER_FLAGS: sets PINPOOL_CPPFLAGS and PINPOOL_CFLAGS.
AC_DEFUN([PINPOOL_COMPILER_FLAGS], [
AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AC_ARG_ENABLE([assertions],
    [AS_HELP_STRING([--enable-assertions], [check internal invariants and the lock order])])

PINPOOL_CPPFLAGS="-D_GNU_SOURCE"
AS_IF([test "$enable_assertions" = yes],
    [PINPOOL_CPPFLAGS="$PINPOOL_CPPFLAGS -DPINPOOL_ASSERTIONS"])

PINPOOL_CFLAGS="-std=c11 -pthread -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2 -Wundef"
PINPOOL_CFLAGS="$PINPOOL_CFLAGS -Wstrict-prototypes -Wmissing-prototypes -Wcast-qual -Wvla"
PINPOOL_CFLAGS="$PINPOOL_CFLAGS -Wwrite-strings"
AS_IF([test "$enable_werror" = yes], [PINPOOL_CFLAGS="$PINPOOL_CFLAGS -Werror"])

AC_MSG_CHECKING([for C11 atomics on a 64-bit target])
pinpool_saved_CFLAGS=$CFLAGS
CFLAGS="$CFLAGS -std=c11"
AC_COMPILE_IFELSE(
    [AC_LANG_PROGRAM([[#include <stdatomic.h>]], [[_Static_assert(sizeof(void *) == 8, "");]])],
    [AC_MSG_RESULT([yes])],
    [AC_MSG_RESULT([no])
     AC_MSG_ERROR([pinpool needs a 64-bit target, and gcc or clang with C11])])
CFLAGS=$pinpool_saved_CFLAGS

AC_SUBST([PINPOOL_CPPFLAGS])
AC_SUBST([PINPOOL_CFLAGS])
])
