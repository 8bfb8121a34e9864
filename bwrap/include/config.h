/* What bubblewrap's own build system would generate. */
#define _GNU_SOURCE 1
#define PACKAGE_STRING "bubblewrap " BWRAP_VERSION

/* musl does not bring PATH_MAX in by the way, as glibc does. */
#include <limits.h>
