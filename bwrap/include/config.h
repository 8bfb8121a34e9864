/* What bubblewrap's own build system would generate. */
#define _GNU_SOURCE 1
#define PACKAGE_STRING "bubblewrap " BWRAP_VERSION

/* musl does not bring PATH_MAX in by the way, as glibc does. */
#include <limits.h>

/* bubblewrap sets no_new_privs, which nothing can unset, so sudo could never work in an image. The only program that
   it runs here is our init, which sets the flag itself for each process that is to have it. */
#include <sys/prctl.h>
#define prctl(option, ...) ((option) == PR_SET_NO_NEW_PRIVS ? 0 : prctl(option, __VA_ARGS__))
